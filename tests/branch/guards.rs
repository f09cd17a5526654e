//! With a patch switched off, the guards keep main safe.

use crate::support::Session;
use crate::{CREDITS, shop};

fn assert_main_is_sound(main: &mut Session) {
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:100");
    main.run("CREATE EXTENSION IF NOT EXISTS amcheck; SELECT bt_index_parent_check(indexrelid, true) FROM pg_index WHERE indrelid = 'customer'::regclass");
    assert_eq!(
        main.value(
            "SET enable_seqscan = off; SELECT count(*) FROM customer WHERE id > 0 AND email > ''"
        ),
        "3"
    );
}

fn assert_breach(session: &mut Session, sql: &str) {
    assert!(session.fails("XX000", sql).message.starts_with("branch_breached: "), "{sql}");
    session.run("ROLLBACK");
}

#[test]
fn an_unpatched_table_aborts_the_commit_even_without_statistics() {
    for counting in ["on", "off"] {
        let (_db, mut main, mut branch) = shop("");
        branch.run(&format!(
            "SET track_counts = {counting}; SET ramal.faults = 'no_patch,no_index_patch'"
        ));
        assert_breach(&mut branch, "UPDATE customer SET credit = 0");
        assert_breach(
            &mut branch,
            "BEGIN; SAVEPOINT s; DELETE FROM customer; RELEASE s; PREPARE TRANSACTION 'guard'",
        );
        assert_main_is_sound(&mut main);
    }
}

#[test]
fn leaving_the_branch_does_not_launder_a_breach() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SET ramal.faults = 'no_patch,no_index_patch'");
    let hiding = "DO $$ BEGIN DELETE FROM customer WHERE id = 3; PERFORM ramal_checkout('main');
                  BEGIN PERFORM FROM customer; EXCEPTION WHEN others THEN END; END $$";
    assert_breach(&mut branch, hiding);
    assert_main_is_sound(&mut main);
}

#[test]
fn a_rebuilt_relcache_entry_is_patched_again() {
    // The function's lock takes in main's invalidation, between two rows of one statement.
    let (db, mut main, _branch) = shop(
        "CREATE FUNCTION pause() RETURNS int LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); PERFORM FROM audit; RETURN 0; END';",
    );
    for (faults, survives) in [("no_repatch", false), ("", true)] {
        let mut branch = db.session();
        branch.run(&format!("SELECT ramal_checkout('b'); SET ramal.faults = '{faults}'"));
        main.run("SELECT pg_advisory_lock(1)");
        let writing = branch.spawn_blocked("INSERT INTO customer (name, credit) SELECT 'x', CASE g WHEN 2 THEN pause() END FROM generate_series(1, 3) g");
        main.run(
            "GRANT SELECT ON customer TO postgres; ALTER TABLE customer SET (fillfactor = 90)",
        );
        main.run("SELECT pg_advisory_unlock(1)");
        assert_eq!(
            writing
                .join()
                .1
                .map_err(|error| error.message.starts_with("branch_breached"))
                .map(|_| ()),
            if survives { Ok(()) } else { Err(true) }
        );
        assert_main_is_sound(&mut main);
    }
    assert_eq!(main.value("SELECT count(*) FROM ramal_diff('b')"), "3");
}

#[test]
fn an_unpatched_index_gets_no_entry() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SET ramal.faults = no_index_patch");
    assert_breach(&mut branch, "INSERT INTO customer (name, email) VALUES ('x', 'x@x')");
    assert_main_is_sound(&mut main);
}

#[test]
fn an_index_that_is_built_during_a_transaction_is_covered() {
    let (db, mut main, mut branch) = shop("");
    // The build stops once its index takes entries, waiting for this snapshot.
    let mut old = db.session();
    old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    branch.run("BEGIN; SELECT count(*) FROM customer");
    let building =
        db.session().spawn_blocked("CREATE UNIQUE INDEX CONCURRENTLY by_name ON customer (name)");
    main.wait_for("SELECT indisready FROM pg_index WHERE indexrelid = to_regclass('by_name')", "t");
    branch.run("INSERT INTO customer (name) VALUES ('x'); SAVEPOINT s");
    branch.fails("23505", "INSERT INTO customer (name) VALUES ('x')");
    branch.run("ROLLBACK TO s; COMMIT");
    old.run("COMMIT");
    building.succeeds();
    assert_main_is_sound(&mut main);
    assert_eq!(
        branch.value("SET enable_seqscan = off; SELECT id FROM customer WHERE name = 'x'"),
        "4"
    );
}

#[test]
fn a_hidden_row_keeps_its_entries_in_mains_indexes() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("DELETE FROM customer");
    for _ in 0..3 {
        assert_eq!(branch.value("SET enable_seqscan = off; SET enable_bitmapscan = off; SELECT count(*) FROM customer WHERE id > 0"), "0");
    }
    assert_main_is_sound(&mut main);
}

#[test]
fn a_table_of_another_access_method_can_be_read_but_not_written() {
    let (_db, _main, mut branch) = shop(
        "CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler; CREATE TABLE odd (id int PRIMARY KEY) USING other; INSERT INTO odd VALUES (1);",
    );
    assert_eq!(branch.value("SELECT * FROM odd"), "1");
    branch.fails("0A000", "INSERT INTO odd VALUES (2)");
}
