use crate::{CREDITS, shop, stale_rows, trigger};

const ROWS: &str = "SELECT string_agg(name || ':' || credit, ' ' ORDER BY id) FROM customer";

#[test]
fn a_rebase_takes_mains_rows_and_keeps_the_log() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET name = 'Ada', credit = 1 WHERE id = 1; SELECT * FROM customer");
    branch.run("MERGE INTO audit USING (SELECT) s ON false WHEN NOT MATCHED THEN INSERT (what) VALUES ('x')");
    let log = "SELECT index, type, action, key, actor, at FROM ramal_log('b')";
    let before = main.rows(log);
    main.run("UPDATE customer SET name = name || '!'");
    branch.run(
        "BEGIN; SELECT ramal_rebase('b'); UPDATE customer SET credit = 2 WHERE id = 2; COMMIT",
    );
    assert_eq!(
        (branch.value(ROWS), stale_rows(&mut main).len()),
        ("Ada!:1 Bo!:2 Cy!:100".into(), 0)
    );
    assert_eq!(main.rows(log)[..2], before);
    assert_eq!(
        main.value("SELECT input FROM ramal_log('b') LIMIT 1"),
        r#"{"name": "Ada!", "credit": 1}"#
    );
    main.run("UPDATE customer SET credit = 3 WHERE id = 3");
    assert_eq!(stale_rows(&mut main), [r#"customer|{"id": 3}|changed|read"#]);
    main.run("SELECT ramal_rebase('b'); SELECT ramal_merge('b')");
    assert_eq!(main.value(ROWS), "Ada!:1 Bo!:2 Cy!:3");
}

#[test]
fn a_conflict_changes_nothing_until_a_side_is_preferred() {
    for (prefer, expected) in [("main", "A:5 B:100 C:100"), ("Branch", "A:1 B:100")] {
        let (_db, mut main, mut branch) = shop("");
        branch
            .run("UPDATE customer SET credit = 1 WHERE id = 1; DELETE FROM customer WHERE id = 3");
        main.run(
            "UPDATE customer SET name = left(name, 1); UPDATE customer SET credit = 5 WHERE id = 1",
        );
        assert!(main.fails("RM003", "SELECT ramal_rebase('b')").message.contains("credit"));
        main.fails("22023", "SELECT ramal_rebase('b', 'mine')");
        assert_eq!(branch.value(ROWS), "Ada:1 B:100");
        main.run(&format!("SELECT ramal_rebase('b', '{prefer}')"));
        assert_eq!(branch.value(ROWS), expected);
        main.run("SELECT ramal_merge('b')");
        assert_eq!(main.value(ROWS), expected);
    }
}

#[test]
fn a_row_that_is_gone_or_taken_can_only_give_way() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1; INSERT INTO customer VALUES (9, 'mine'); UPDATE customer SET credit = 9 WHERE id = 9");
    main.run("DELETE FROM customer WHERE id = 2; INSERT INTO customer VALUES (9, 'theirs')");
    assert_eq!(main.fails("RM003", "SELECT ramal_rebase('b', 'branch')").detail_json()["count"], 2);
    main.run("SELECT ramal_rebase('b', 'main'); SELECT ramal_merge('b')");
    assert_eq!(main.value(ROWS), "Ada:1 Cy:1 theirs:100");
}

#[test]
fn triggers_and_cascades_run_again_over_mains_rows() {
    let (_db, mut main, mut branch) = shop(&trigger(
        "charge",
        "AFTER INSERT",
        "orders",
        "UPDATE customer SET credit = credit - NEW.total WHERE id = NEW.customer_id; RETURN NULL;",
    ));
    branch.run("INSERT INTO orders (customer_id, total) VALUES (1, 10)");
    main.run("INSERT INTO orders (customer_id, total) VALUES (1, 5)");
    branch.run("SELECT ramal_rebase('b'); DELETE FROM customer WHERE id = 3");
    assert_eq!(branch.value(CREDITS), "1:85 2:100");
    main.run("INSERT INTO orders (customer_id, total) VALUES (3, 0)");
    main.fails("RM003", "SELECT ramal_rebase('b')");
    main.run("SELECT ramal_rebase('b', 'branch')");
    assert_eq!(main.value("SELECT count(*) FROM ramal_diff('b') WHERE kind = 'deleted'"), "2");
    assert_eq!(main.value(CREDITS), "1:95 2:100 3:100");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:85 2:100");
}

#[test]
fn giving_way_follows_a_row_through_its_keys() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET id = 30 WHERE id = 3; UPDATE customer SET credit = 1 WHERE id = 30; UPDATE customer SET id = 20 WHERE id = 2");
    main.run(
        "UPDATE customer SET credit = 3 WHERE id = 3; INSERT INTO customer VALUES (20, 'theirs')",
    );
    main.run("SELECT ramal_rebase('b', 'main'); SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:3 20:100");
}
