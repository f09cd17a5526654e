//! What finished branches leave behind.

use crate::{shop, stored};

const WORK: &str =
    "UPDATE customer SET credit = 1 WHERE id = 1; SELECT * FROM customer WHERE id = 2 FOR UPDATE";

#[test]
fn a_discard_leaves_nothing() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WORK);
    assert_eq!(stored(&mut main), "2|1|1|0");
    branch.run(&format!("BEGIN; {WORK}; SELECT ramal_discard('b'); COMMIT"));
    assert_eq!(stored(&mut main), "0|0|0|0");
    let catalogs = "SELECT (SELECT count(*) FROM ramal.log_statement) + (SELECT count(*) FROM ramal.log_commit) + (SELECT count(*) FROM ramal.log_settings) + count(*) FROM ramal.branch_table";
    assert_eq!(main.value(catalogs), "0");
}

#[test]
fn a_merge_keeps_its_record_until_it_is_pruned() {
    for on_main in ["SELECT", "UPDATE customer SET name = 'x'"] {
        let (_db, mut main, mut branch) = shop("");
        branch.run(WORK);
        main.run(&format!("{on_main}; SELECT ramal_merge('b', 'ignore'); SELECT ramal_begin('open', enter => false)"));
        // The twin has the log's entry, and the row that landed.
        assert_eq!(stored(&mut main), "2|1|0|0");
        assert_eq!(
            main.value(
                "SELECT ramal_prune('1 hour'), (SELECT writes FROM ramal.branches WHERE name = 'b')"
            ),
            "0|1"
        );
        assert_eq!(main.value("SELECT ramal_prune('0 s')"), "1");
        assert_eq!(
            (stored(&mut main), main.rows("SELECT name FROM ramal.branches")),
            ("0|0|0|0".into(), vec!["open".into()])
        );
    }
}

#[test]
fn a_merge_that_lands_as_it_is_keeps_nothing_of_a_row_that_was_only_locked() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0), (3, 0);",
    );
    branch.run("UPDATE t SET n = 1 WHERE id = 1; SELECT FROM t WHERE id > 1 FOR UPDATE");
    let prefix = main.value("SELECT prefix FROM ramal.storage WHERE relation = 't'::regclass");
    let in_twin = format!("SELECT count(*) FROM ramal_store.{prefix}_twin");
    assert_eq!(main.number(&in_twin), 3);
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.number(&in_twin), 1);
}
