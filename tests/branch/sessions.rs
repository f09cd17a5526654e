//! Entering and leaving branches. A session must never slip onto main.

use crate::support::Database;
use crate::{CREDITS, SHOP, shop, status};

const WRITE: &str = "UPDATE customer SET credit = 0 WHERE id = 1";

#[test]
fn a_branch_is_isolated_until_it_merges() {
    let (_db, mut main, mut branch) = shop("");
    assert_eq!(branch.run(WRITE), 1);
    main.run("UPDATE customer SET credit = 7 WHERE id = 3");
    assert_eq!(branch.value(CREDITS), "1:0 2:100 3:7");
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:7");
    assert_eq!(
        branch.value("SELECT branch, status, replayed, changed, stale FROM ramal_merge('b')"),
        "b|merged|1|1|[]"
    );
    assert_eq!(branch.value("SELECT ramal_current()"), "main");
    assert_eq!(main.value(CREDITS), "1:0 2:100 3:7");
    assert_eq!(
        main.value("SELECT kind, before->'credit', after->'credit' FROM ramal_diff('b')"),
        "updated|100|0"
    );
}

#[test]
fn names_are_checked_and_can_be_used_again() {
    let (_db, mut main, mut branch) = shop("");
    main.fails("42710", "SELECT ramal_begin('b')");
    for name in ["'main'", "'MAIN'", "''", "E'x\\n'", "' x'"] {
        assert!(!main.fails("22023", &format!("SELECT ramal_begin({name})")).hint.is_empty());
    }
    main.fails("54000", "SELECT ramal_begin(repeat('x', 201))");
    main.fails("54000", "SELECT ramal_begin('big', jsonb_build_object('a', repeat('x', 1100000)))");
    main.fails("22023", "SELECT ramal_diff(NULL)");
    main.fails("RM001", "SELECT ramal_checkout('nope')");
    assert!(main.value("SELECT ramal_begin(enter => false)").starts_with("branch-"));
    assert_eq!(
        main.value("SELECT ramal_begin('it''s \"ü\"; --'), ramal_current()"),
        "it's \"ü\"; --|it's \"ü\"; --"
    );
    branch.run(&format!("{WRITE}; SELECT ramal_discard('b'); SELECT ramal_begin('b')"));
    assert_eq!(branch.value(CREDITS), "1:100 2:100 3:100");
    assert_eq!(
        branch.rows("SELECT status FROM ramal.branches WHERE name = 'b' ORDER BY 1"),
        ["discarded", "open"]
    );
}

#[test]
fn a_rollback_does_not_undo_entering() {
    let (_db, mut session, _branch) = shop("");
    session.run("BEGIN; SELECT ramal_checkout('b'); ROLLBACK");
    assert_eq!(session.value("SELECT ramal_current(), current_setting('ramal.branch')"), "b|b");
    session.run("BEGIN; SET LOCAL ramal.branch = main; SAVEPOINT s; SELECT ramal_begin('gone'); ROLLBACK TO s");
    assert_eq!(session.value("SELECT ramal_current()"), "gone");
    session.run("ROLLBACK");
    session.fails("RM001", WRITE);
    session.fails("RM001", CREDITS);
    session.run("SELECT ramal_checkout('main')");
    assert_eq!(session.value(CREDITS), "1:100 2:100 3:100");
}

#[test]
fn a_rollback_undoes_leaving() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    for leave in
        ["ramal_merge('b')", "ramal_discard('b')", "ramal_propose('b')", "ramal_checkout('main')"]
    {
        branch.run(&format!("BEGIN; SELECT {leave}"));
        assert_eq!(branch.value("SELECT ramal_current()"), "main");
        branch.run("ROLLBACK");
        assert_eq!(
            branch.value(&format!("SELECT ramal_current(), ({CREDITS})")),
            "b|1:0 2:100 3:100"
        );
    }
    assert_eq!(
        (status(&mut main, "b"), main.value(CREDITS)),
        ("open".into(), "1:100 2:100 3:100".into())
    );
}

#[test]
fn a_session_whose_branch_is_gone_fails_until_it_leaves() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    main.run("SELECT ramal_discard('b')");
    assert!(branch.fails("RM002", WRITE).hint.contains("ramal_checkout('main')"));
    main.run("SELECT ramal_begin('b', enter => false)");
    branch.fails("RM002", WRITE);
    main.run("SELECT ramal_discard('b'); SELECT ramal_prune('0 s')");
    branch.fails("RM001", "COPY customer TO STDOUT");
    branch.run("SELECT ramal_checkout('main')");
    assert_eq!(branch.value(CREDITS), "1:100 2:100 3:100");
}

#[test]
fn the_setting_selects_a_branch() {
    let (db, mut main, _branch) = shop("");
    let mut told = db.try_connect("postgres", "-c ramal.branch=b").unwrap();
    told.run(WRITE);
    db.try_connect("postgres", "-c ramal.branch=typo").unwrap().fails("RM001", WRITE);
    main.run("BEGIN; SELECT ramal_checkout('b', local => true)");
    assert_eq!(main.value(CREDITS), "1:0 2:100 3:100");
    main.run("COMMIT; BEGIN; SET ramal.branch = b; ROLLBACK");
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:100");
    main.run("SELECT ramal_checkout('b')");
    main.run("DISCARD ALL");
    assert_eq!(main.value("SELECT ramal_current()"), "main");
}

#[test]
fn a_database_without_the_extension_refuses_a_selected_branch() {
    let db = Database::create(&crate::support::Server::shared(), "");
    db.session().run(SHOP);
    db.try_connect("postgres", "-c ramal.branch=b").unwrap().fails("RM001", WRITE);
}

#[test]
fn one_transaction_can_switch_back_and_forth() {
    let (_db, mut session, _branch) = shop("");
    session.run(
        "DO $$ BEGIN
            UPDATE customer SET credit = 1 WHERE id = 1;
            PERFORM ramal_checkout('b');
            UPDATE customer SET credit = credit + 1 WHERE id IN (1, 2);
            PERFORM ramal_begin('c');
            UPDATE customer SET credit = 3 WHERE id = 3;
            PERFORM ramal_merge('c');
            CREATE TABLE fresh (id int PRIMARY KEY);
            PERFORM ramal_checkout('b');
            INSERT INTO fresh VALUES (1);
        END $$",
    );
    assert_eq!(session.value(CREDITS), "1:2 2:101 3:3");
    session.run("SELECT ramal_checkout('main')");
    assert_eq!(
        session.value(&format!("SELECT ({CREDITS}), count(*) FROM fresh")),
        "1:1 2:100 3:3|0"
    );
    session.run("SELECT ramal_merge('b')");
    assert_eq!(
        session.value(&format!("SELECT ({CREDITS}), count(*) FROM fresh")),
        "1:2 2:101 3:3|1"
    );
}

#[test]
fn switching_is_refused_with_a_cursor_or_a_deferred_check_pending() {
    let (_db, main, branch) = shop(
        "CREATE TABLE note (id int PRIMARY KEY, c int REFERENCES customer DEFERRABLE INITIALLY DEFERRED);",
    );
    for (mut session, other) in [(main, "b"), (branch, "main")] {
        for pending in [
            "DECLARE c CURSOR FOR SELECT * FROM customer; FETCH c",
            "INSERT INTO note VALUES (1, 99)",
        ] {
            for switch in
                [format!("SELECT ramal_checkout('{other}')"), format!("SET ramal.branch = {other}")]
            {
                session.run(&format!("BEGIN; {pending}"));
                session.fails("0A000", &switch);
                session.run("ROLLBACK");
            }
        }
        session.run(&format!("BEGIN; DECLARE c CURSOR FOR SELECT * FROM customer; CLOSE c; SELECT ramal_checkout('{other}'); COMMIT"));
    }
}

#[test]
fn a_function_that_sets_the_branch_cannot_leave_a_check_behind() {
    let (_db, mut main, _branch) = shop(
        "CREATE TABLE note (id int PRIMARY KEY, c int REFERENCES customer DEFERRABLE INITIALLY DEFERRED);
         CREATE FUNCTION peek() RETURNS int LANGUAGE sql SET ramal.branch = b AS 'INSERT INTO note VALUES (1, 99) RETURNING 1';",
    );
    main.fails("0A000", "SELECT peek()");
    assert_eq!(main.value("SELECT count(*) FROM ramal_diff('b')"), "0");
}

#[test]
fn a_merge_runs_the_deferred_checks_of_its_own_transaction_first() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE note (id int PRIMARY KEY, c int REFERENCES customer DEFERRABLE INITIALLY DEFERRED);",
    );
    branch.fails("23503", "INSERT INTO note VALUES (1, 99); SELECT ramal_merge('b')");
    branch.run("INSERT INTO note VALUES (1, 1); SELECT ramal_merge('b')");
    assert_eq!(main.value("SELECT * FROM note"), "1|1");
}

#[test]
fn a_snapshot_older_than_the_branchs_last_change_cannot_write() {
    let (db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    branch.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    main.run("SELECT ramal_rebase('b')");
    branch.fails("40001", WRITE);
    let mut late = db.session();
    late.run("SELECT ramal_checkout('b')");
    late.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    main.run("SELECT ramal_merge('b')");
    late.fails("RM002", WRITE);
}

#[test]
fn two_branches_never_draw_the_same_id_and_lastval_is_left_alone() {
    let (_db, mut other, mut branch) = shop("");
    other.run("SELECT ramal_begin('c')");
    for (session, id) in [(&mut branch, "4"), (&mut other, "5")] {
        session
            .run("INSERT INTO customer (name) VALUES ('new'); SELECT ramal_begin(enter => false)");
        assert_eq!(session.value("SELECT lastval()"), id);
    }
    other.run("SELECT ramal_merge('c'); SELECT ramal_merge('b')");
    assert_eq!(other.rows("SELECT id FROM customer WHERE name = 'new' ORDER BY 1"), ["4", "5"]);
}

#[test]
fn names_and_values_survive_a_database_that_is_not_utf8() {
    let db = Database::create(
        &crate::support::Server::shared(),
        "ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0",
    );
    let mut session = db.session();
    session.run("CREATE EXTENSION ramal; CREATE TABLE \"café\" (\"clé\" text PRIMARY KEY, \"é\" text); INSERT INTO \"café\" VALUES ('à', 'a')");
    session.run("SELECT ramal_begin('été'); SET app.x = 'ü'; UPDATE \"café\" SET \"é\" = 'ç'");
    assert!(
        session
            .rows("SELECT ramal_show('été')")
            .contains(&"  ~ clé=\"à\"  é: \"a\" -> \"ç\"".to_owned())
    );
    assert_eq!(
        session.value("SELECT records->0->'after' FROM ramal_merge('été')"),
        r#"{"é": "ç", "clé": "à"}"#
    );
}
