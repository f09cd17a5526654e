//! A rollback to a savepoint takes back what ramal did since, and nothing else.

use crate::{CREDITS, shop, stale_rows};

const WRITE: &str = "UPDATE customer SET credit = 3 WHERE id = 3";

#[test]
fn the_branch_is_as_it_was_before_the_savepoint() {
    let (_db, mut main, mut branch) = shop("");
    let undone = |call: &str| {
        format!("BEGIN; SAVEPOINT s; {call}; SELECT count(*) FROM customer; ROLLBACK TO s")
    };
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    branch.run(&undone("SELECT ramal_propose('b'); SELECT ramal_checkout('b')"));
    branch.run("UPDATE customer SET credit = 2 WHERE id = 2; COMMIT");
    branch.run(&undone("SELECT ramal_rebase('b')"));
    branch.run(&format!("{WRITE}; COMMIT"));
    assert_eq!(main.value("SELECT count(*) FROM ramal_diff('b')"), "3");
    branch.run("SELECT ramal_propose('b')");
    for (call, code) in [
        ("SELECT ramal_withdraw('b'); SELECT ramal_checkout('b')", "RM002"),
        ("SELECT ramal_begin('gone')", "RM001"),
    ] {
        branch.run(&undone(call));
        branch.fails(code, WRITE);
        branch.run("ROLLBACK");
    }
}

#[test]
fn a_migration_that_was_tried_against_the_branch_leaves_no_trace() {
    for migration in [
        "ALTER TABLE customer DROP email",
        "ALTER TABLE customer ADD z int",
        "CREATE INDEX ON customer (name)",
    ] {
        let (_db, mut session, mut branch) = shop("");
        branch.run(WRITE);
        session.run(&format!("BEGIN; SAVEPOINT s; {migration}; SELECT ramal_checkout('b'); SELECT * FROM customer; ROLLBACK TO s"));
        session.run("UPDATE customer SET credit = 1 WHERE id = 1; COMMIT");
        assert_eq!(branch.value("SELECT * FROM customer WHERE id = 1"), "1|Ada|ada@x|1");
        assert_eq!(session.notices(), [""; 0]);
    }
}

#[test]
fn a_migration_waits_for_a_table_that_was_used_in_the_savepoint() {
    let (_db, mut main, mut branch) = shop("CREATE INDEX by_name ON customer (name);");
    branch.run(&format!("BEGIN; SAVEPOINT s; {WRITE}; ROLLBACK TO s"));
    let dropping = main.spawn("DROP INDEX by_name");
    assert!(dropping.blocks());
    branch.run(&format!("{WRITE}; COMMIT"));
    main = dropping.succeeds().0;
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:3");
}

#[test]
fn a_query_that_a_cursor_began_in_the_savepoint_goes_on_in_the_branch() {
    let (_db, _main, mut branch) = shop(
        "CREATE FUNCTION credits() RETURNS SETOF int STABLE LANGUAGE sql AS 'SELECT credit FROM customer';",
    );
    branch.run(WRITE);
    branch.run("BEGIN; DECLARE c CURSOR FOR SELECT credits(); SAVEPOINT s; FETCH c; ROLLBACK TO s");
    branch.fails("0A000", "SELECT ramal_checkout('main')");
    branch.run("ROLLBACK TO s");
    assert_eq!(branch.rows("FETCH ALL c").last().unwrap(), "3");
}

#[test]
fn a_row_that_was_read_in_the_savepoint_still_counts() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("BEGIN; SAVEPOINT s; SELECT * FROM customer WHERE id = 2; ROLLBACK TO s; COMMIT");
    main.run("UPDATE customer SET credit = 0");
    assert_eq!(stale_rows(&mut main), [r#"customer|{"id": 2}|changed|read"#]);
}
