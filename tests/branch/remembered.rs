//! What backends remember between transactions never stands in for what has changed since.

use crate::support::{Cluster, Database, Session};
use crate::{CREDITS, SHOP, shop, stale_rows};

fn in_branch(db: &Database) -> Session {
    db.try_connect("postgres", "-c ramal.branch=b").unwrap()
}

/// Enough for the backend to keep a summary of the shadows.
fn read_often(session: &mut Session) {
    session.run(&format!("{CREDITS};").repeat(50));
}

fn has_shadows_open(session: &mut Session) -> bool {
    let locks = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND relation::regclass::text LIKE '%shadows'";
    session.number(locks) > 0
}

#[test]
fn a_summary_answers_until_another_session_writes() {
    // Another test's long transaction would make each snapshot seem older than the writes.
    let cluster = Cluster::new(&["autovacuum = off"]);
    let db = cluster.database();
    let (mut main, mut writer) = (db.session(), db.session());
    main.run(SHOP);
    writer.run("SELECT ramal_begin('b'); UPDATE customer SET credit = 1 WHERE id = 1");
    let mut reader = in_branch(&db);
    for (write, on_main, expected) in [
        ("UPDATE customer SET credit = 2 WHERE id = 2", "", "1:1 2:2 3:100"),
        ("DELETE FROM customer WHERE id = 3", "", "1:1 2:2"),
        (
            "INSERT INTO customer (id, name) VALUES (4, 'Di')",
            "INSERT INTO customer (id, name, credit) VALUES (4, 'Ed', 0)",
            "1:1 2:2 4:100",
        ),
    ] {
        read_often(&mut reader);
        reader.run(&format!("BEGIN; {CREDITS}"));
        assert!(!has_shadows_open(&mut reader), "{write}");
        writer.run(write);
        main.run(on_main);
        assert_eq!(reader.value(CREDITS), expected);
        reader.run("COMMIT");
    }
}

#[test]
fn a_summary_made_during_a_write_goes_by_its_outcome() {
    for (outcome, expected) in [("COMMIT", "1:1 3:100"), ("ROLLBACK", "1:1 2:100 3:100")] {
        let (db, _main, mut writer) = shop("");
        writer.run("UPDATE customer SET credit = 1 WHERE id = 1");
        writer.run("BEGIN; DELETE FROM customer WHERE id = 2");
        let mut reader = in_branch(&db);
        read_often(&mut reader);
        read_often(&mut writer);
        assert_eq!(reader.value(CREDITS), "1:1 2:100 3:100");
        writer.run(outcome);
        assert_eq!([reader.value(CREDITS), writer.value(CREDITS)], [expected; 2]);
    }
}

#[test]
fn a_summary_hides_nothing_from_an_older_snapshot() {
    let (db, _main, mut writer) = shop("");
    writer.run("UPDATE customer SET credit = 1 WHERE id = 1");
    let mut reader = in_branch(&db);
    reader.run(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {CREDITS}"));
    writer.run("DELETE FROM customer WHERE id = 2");
    read_often(&mut reader);
    assert_eq!(reader.value(CREDITS), "1:1 2:100 3:100");
}

#[test]
fn a_summary_does_not_outlast_the_meaning_of_its_keys() {
    let (_db, mut main, mut branch) = shop("DROP TABLE orders;");
    branch.run("DELETE FROM customer WHERE id = 2");
    read_often(&mut branch);
    main.run("ALTER TABLE customer ALTER id TYPE int USING id + 1");
    assert_eq!(branch.value(CREDITS), "2:100 4:100");
}

#[test]
fn a_tables_first_write_is_seen_by_a_session_that_found_it_unchanged() {
    let (db, mut main, mut writer) = shop("");
    let mut reader = in_branch(&db);
    reader.run("TABLE customer");
    assert_eq!(reader.value(CREDITS), "1:100 2:100 3:100");
    writer.run("BEGIN; INSERT INTO customer (id, name, credit) VALUES (4, 'Di', 4)");
    assert_eq!(reader.value(CREDITS), "1:100 2:100 3:100");
    writer.run("COMMIT");
    main.run("INSERT INTO customer (id, name) VALUES (4, 'Ed')");
    assert_eq!(reader.value(CREDITS), "1:100 2:100 3:100 4:4");
    writer.run("DELETE FROM customer WHERE id = 3");
    assert_eq!(reader.value(CREDITS), "1:100 2:100 4:4");
}

#[test]
fn a_standby_sees_each_write_that_arrives() {
    let primary = Cluster::new(&[]);
    let db = primary.database();
    let mut writer = db.session();
    writer.run(SHOP);
    writer.run("SELECT ramal_begin('b'); TABLE customer");
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    let mut reader = in_branch(&db.on(&standby));
    for (id, expected) in [(1, "2:100 3:100"), (2, "3:100")] {
        read_often(&mut reader);
        writer.run(&format!("DELETE FROM customer WHERE id = {id}"));
        standby.catch_up_with(&primary);
        assert_eq!(reader.value(CREDITS), expected);
    }
}

const READ: &str = "SELECT * FROM customer WHERE id = 1";
const STALE: [&str; 1] = [r#"customer|{"id": 1}|changed|read"#];

#[test]
fn a_second_read_leaves_the_store_alone() {
    let (db, mut main, mut branch) = shop("");
    branch.run(READ);
    let mut other = in_branch(&db);
    other.run(&format!("BEGIN; {READ}"));
    let locks = "SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND relation::regclass::text LIKE '%reads'";
    assert_eq!(other.number(locks), 0);
    main.run("UPDATE customer SET credit = 0");
    assert_eq!(stale_rows(&mut main), STALE);
}

#[test]
fn a_read_that_did_not_count_in_this_branch_counts_the_next_time() {
    for earlier in [
        vec![format!("BEGIN; {READ}; ROLLBACK")],
        vec![
            format!("BEGIN; {READ}; PREPARE TRANSACTION 'read'"),
            "ROLLBACK PREPARED 'read'".into(),
        ],
        vec![format!("SELECT ramal_begin('other'); {READ}"), "SELECT ramal_checkout('b')".into()],
        vec!["SELECT * FROM orders WHERE id = 1".into()],
    ] {
        let (_db, mut main, mut branch) = shop("");
        earlier.iter().for_each(|sql| _ = branch.run(sql));
        branch.run(READ);
        main.run("UPDATE customer SET credit = 0");
        assert_eq!(stale_rows(&mut main), STALE, "{earlier:?}");
    }
}

#[test]
fn a_read_counts_under_a_key_that_was_another_rows() {
    let (_db, mut main, mut branch) = shop("DROP TABLE orders;");
    branch.run(READ);
    main.run("ALTER TABLE customer ALTER id TYPE int USING id - 1");
    branch.run(READ);
    main.run("UPDATE customer SET credit = 0 WHERE id = 1");
    assert_eq!(stale_rows(&mut main), STALE);
}

#[test]
fn nothing_carries_over_to_an_extension_that_is_made_anew() {
    let (_db, mut main, mut branch) = shop("");
    let work = format!("UPDATE customer SET credit = 2 WHERE id = 2; {READ}");
    branch.run(&work);
    main.run("DROP EXTENSION ramal; CREATE EXTENSION ramal");
    branch.run(&format!("SELECT ramal_begin('b'); {work}"));
    main.run("UPDATE customer SET credit = 0 WHERE id = 1");
    assert_eq!(stale_rows(&mut main), STALE);
    branch.run("SELECT ramal_merge('b', on_stale => 'ignore')");
    assert_eq!(main.value(CREDITS), "1:0 2:2 3:100");
}
