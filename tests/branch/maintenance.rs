//! Work on indexes, beside the branches that are using them.

use crate::support::{Cluster, Session};
use crate::{CREDITS, SHOP, shop};

fn index_of(main: &mut Session, store: &str) -> String {
    main.value(&format!(
        "SELECT oid::regclass FROM pg_class WHERE relname LIKE 'customer%{store}_key'"
    ))
}

#[test]
fn a_write_reaches_the_index_that_a_concurrent_reindex_has_just_swapped_in() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    branch.run("BEGIN; SELECT count(*) FROM customer");
    let index = index_of(&mut main, "twin");
    let reindex = main.spawn_blocked(&format!("REINDEX INDEX CONCURRENTLY {index}"));
    branch.run("UPDATE customer SET credit = 2 WHERE id = 2; COMMIT");
    let (mut main, _) = reindex.succeeds();
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:1 2:2 3:100");
}

#[test]
fn a_write_reaches_an_index_that_is_moving_to_another_tablespace() {
    let cluster = Cluster::new(&["allow_in_place_tablespaces = on"]);
    let db = cluster.database();
    let (mut main, mut branch) = (db.session(), db.session());
    main.run(SHOP);
    main.run("CREATE TABLESPACE other LOCATION ''");
    branch.run("SELECT ramal_begin('b'); UPDATE customer SET credit = 1 WHERE id = 1");
    main.run("BEGIN; ALTER INDEX ramal.log_statement_key SET TABLESPACE other");
    let write = branch.spawn("UPDATE customer SET credit = 2 WHERE id = 2");
    write.blocks();
    main.run("COMMIT");
    write.succeeds();
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:1 2:2 3:100");
}

#[test]
fn a_standby_replays_a_reindex_only_once_its_readers_are_done() {
    let primary = Cluster::new(&["max_standby_streaming_delay = -1"]);
    let db = primary.database();
    let (mut main, mut branch) = (db.session(), db.session());
    main.run(SHOP);
    branch.run("SELECT ramal_begin('b'); UPDATE customer SET credit = 1 WHERE id = 1");
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    let (mut reader, mut watcher) = (db.on(&standby).session(), db.on(&standby).session());
    reader.run("SET ramal.branch = 'b'");
    reader.run("BEGIN; SELECT count(*) FROM customer");
    let index = index_of(&mut main, "shadows");
    main.run(&format!("REINDEX INDEX CONCURRENTLY {index}"));
    let end = main.value("SELECT pg_current_wal_insert_lsn()");
    main.run("SELECT pg_switch_wal()");
    let is_waiting = "EXISTS (SELECT FROM pg_locks WHERE NOT granted)";
    watcher.wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{end}' OR {is_waiting}"), "t");
    assert_eq!(reader.value(CREDITS), "1:1 2:100 3:100");
}

#[test]
fn a_table_stays_locked_when_the_cursor_that_first_used_it_fails() {
    let (_db, main, mut branch) = shop(
        "CREATE INDEX by_credit ON customer (credit);
         CREATE FUNCTION total(n int) RETURNS bigint LANGUAGE plpgsql
         AS 'BEGIN RETURN (SELECT sum(credit) FROM customer) / (2 - n); END';",
    );
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    branch.run("BEGIN; DECLARE c CURSOR FOR SELECT total(n) FROM generate_series(1, 2) n");
    branch.run("FETCH c; SAVEPOINT s");
    branch.fails("22012", "FETCH c");
    branch.run("ROLLBACK TO s");
    let drop = main.spawn("DROP INDEX by_credit");
    drop.blocks();
    branch.run("UPDATE customer SET credit = 2 WHERE id = 2; COMMIT");
    drop.succeeds();
    assert_eq!(branch.value(CREDITS), "1:1 2:2 3:100");
}

#[test]
fn a_write_is_logged_once_while_mains_key_has_two_indexes() {
    let (_db, mut main, mut branch) = shop("CREATE EXTENSION amcheck;");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    branch.run("BEGIN; SET LOCAL enable_seqscan = off; SELECT credit FROM customer WHERE id = 1");
    let index = index_of(&mut main, "twin");
    let reindex = main.spawn_blocked("REINDEX INDEX CONCURRENTLY customer_pkey");
    branch.run(
        "INSERT INTO customer (name) VALUES ('Di'); UPDATE customer SET credit = 2 WHERE id = 2",
    );
    branch.run("COMMIT");
    let (mut main, _) = reindex.succeeds();
    assert_eq!(main.value("SELECT count(*) FROM ramal_log('b')"), "3");
    main.run(&format!("SELECT bt_index_check('{index}', true); SELECT ramal_merge('b')"));
    assert_eq!(main.value(CREDITS), "1:1 2:2 3:100 4:100");
}

#[test]
fn a_merge_finds_its_rows_when_the_index_on_their_key_is_swapped_meanwhile() {
    let (db, mut main, mut branch) = shop("INSERT INTO audit (what) VALUES ('old');");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1; UPDATE orders SET total = 0");
    branch.run("UPDATE audit SET what = 'new'");
    let (mut reader, mut locker) = (db.session(), db.session());
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    let reindex = db.session().spawn_blocked("REINDEX INDEX CONCURRENTLY audit_pkey");
    locker.run("BEGIN; SELECT FROM customer FOR UPDATE");
    let merge = branch.spawn_blocked("SELECT ramal_merge('b')");
    reader.run("COMMIT");
    main.wait_for("SELECT to_regclass('audit_pkey_ccold') IS NOT NULL", "t");
    locker.run("COMMIT");
    merge.succeeds();
    reindex.succeeds();
    assert_eq!(main.value("SELECT what FROM audit"), "new");
}

#[test]
fn an_anchor_that_an_error_left_behind_lets_no_row_be_updated_twice() {
    let (db, mut main, mut branch) = shop("");
    let update = "UPDATE customer SET credit = credit + 1 WHERE id = 1";
    branch.run("SET ramal.faults = 'anchor_before_index=error'");
    branch.fails("XX000", update);
    let mut late = db.session();
    late.run("SELECT ramal_checkout('b')");
    late.run("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE audit");
    branch.run(&format!("RESET ramal.faults; {update}"));
    let index = index_of(&mut main, "twin");
    main.run(&format!("REINDEX INDEX {index}"));
    late.fails("40001", update);
}
