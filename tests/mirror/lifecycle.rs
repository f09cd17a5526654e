//! The mirror never stands in the way of Postgres, and follows it through a failover.

use serde_json::json;

use crate::fixture::{Mirror, private};
use crate::support::{Cluster, Proxy, ProxyFault};

const LEFT_BEHIND: &str = "
    SELECT (SELECT count(*) FROM pg_replication_slots),
        (SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'ramal mirror' AND datname <> 'postgres')";

fn hanging(change: &str) -> (Mirror, Proxy, Cluster) {
    let (mut m, proxy, cluster) = private(&["statement_timeout = 10s"]);
    proxy.always_on(
        if change.contains("generate_series") { "CONTENT :rows" } else { "CREATE (n:" },
        ProxyFault::Hang,
    );
    m.pg.run(change);
    proxy.wait_past(0);
    (m, proxy, cluster)
}

/// In the stream, in a large transaction, and in a copy.
const CHANGES: [&str; 3] = [
    "INSERT INTO note VALUES (2)",
    "INSERT INTO note SELECT generate_series(2, 30000)",
    "CREATE TABLE big (id int PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 30000); SELECT ramal_mirror('big')",
];

#[test]
fn a_fast_shutdown_does_not_wait_for_arcadedb() {
    for change in CHANGES {
        let (_m, _proxy, cluster) = hanging(change);
        let start = std::time::Instant::now();
        cluster.stop();
        // A request would time out after 15.
        assert!(start.elapsed().as_secs() < 12 && cluster.crashes().is_empty());
    }
}

#[test]
fn dropping_the_database_leaves_no_slot_or_worker() {
    for change in CHANGES {
        let (mut m, _proxy, cluster) = hanging(change);
        m.pg = cluster.session();
        m.pg.run(&format!("DROP DATABASE {}", m.db.name));
        assert_eq!(m.pg.value(LEFT_BEHIND), "0|0");
    }
}

#[test]
fn dropping_the_extension_leaves_no_slot_or_worker() {
    for change in CHANGES {
        let (mut m, _proxy, _cluster) = hanging(change);
        m.pg.run("DROP EXTENSION ramal");
        assert_eq!(m.slots(), 0);
        m.pg.wait_for(LEFT_BEHIND, "0|0");
    }
}

#[test]
fn a_drop_that_fails_or_is_rolled_back_changes_nothing() {
    let (mut m, _proxy, cluster) = private(&[]);
    m.apply("BEGIN; DROP EXTENSION ramal; ROLLBACK; INSERT INTO note VALUES (2)");
    m.apply("BEGIN; SAVEPOINT s; DROP EXTENSION ramal; ROLLBACK TO s; INSERT INTO note VALUES (3); COMMIT");
    let mut other = cluster.session();
    other.run("SET statement_timeout = 300");
    other.fails("57014", &format!("DROP DATABASE {}", m.db.name));
    m.apply("INSERT INTO note VALUES (4)");
    assert_eq!(m.pg.value("SELECT state FROM ramal.mirror_tables"), "streaming");
}

#[test]
fn what_acts_on_the_worker_at_commit_cannot_be_prepared() {
    let (mut m, _proxy, _cluster) = private(&["max_prepared_transactions = 1"]);
    for sql in [
        "DROP EXTENSION ramal",
        "CREATE TABLE more (id int PRIMARY KEY); SELECT ramal_mirror('more')",
        "SELECT ramal_resume()",
        "SELECT ramal_resync()",
    ] {
        m.pg.fails("0A000", &format!("BEGIN; {sql}; PREPARE TRANSACTION 'p'"));
    }
    m.pg.run("BEGIN; ALTER TABLE note ADD more text; INSERT INTO note VALUES (2); PREPARE TRANSACTION 'p'");
    m.apply("COMMIT PREPARED 'p'");
    assert_eq!(m.notes(), json!([1, 2]));
}

#[test]
fn a_mirrored_database_can_be_renamed() {
    let (mut m, _proxy, cluster) = private(&[]);
    m.set("ramal.arcadedb_database", &m.graph.name.clone());
    m.pg = cluster.session();
    m.pg.run(&format!("ALTER DATABASE {} RENAME TO renamed", m.db.name));
    cluster
        .try_connect("renamed", "postgres", "")
        .unwrap()
        .run("BEGIN; INSERT INTO note VALUES (2); COMMIT; SELECT ramal_wait()");
    assert_eq!(m.notes(), json!([1, 2]));
}

#[test]
fn the_wal_limit_holds_for_a_worker_that_cannot_start() {
    let (mut first, _proxy, cluster) = private(&["ramal.max_retained_wal = 1MB"]);
    let allow = |allowed| {
        cluster
            .session()
            .run(&format!("ALTER DATABASE {} ALLOW_CONNECTIONS {allowed}", first.db.name))
    };
    allow(false);
    first.pg.run("SELECT pg_terminate_backend(pid, 5000) FROM ramal.mirror_status; INSERT INTO note VALUES (2)");
    first.pg.run("SELECT ramal_wait()");
    allow(true);

    cluster.configure(&["max_worker_processes = 2"]);
    cluster.restart();
    let mut m = first.reconnected(&cluster);
    m.pg.run("INSERT INTO note VALUES (3); SELECT pg_logical_emit_message(true, 'x', repeat('x', 2 << 20))");
    m.wait_for_status("state, reason, slot_name", "retrying|no_free_worker|NULL");
    assert!(cluster.log().contains("passed ramal.max_retained_wal"));
}

#[test]
fn after_a_failover_it_goes_on_without_a_gap_or_says_why_not() {
    let (mut first, proxy, primary) = private(&[]);
    let has_failover_slots = primary.major_version() >= 17;
    let standby = primary.base_backup(&[
        "--write-recovery-conf",
        "--slot=standby",
        "--create-slot",
        "--dbname=dbname=postgres",
    ]);
    standby.configure(&["hot_standby_feedback = on"]);
    standby.start();
    if has_failover_slots {
        primary.configure(&["synchronized_standby_slots = standby"]);
        primary.reload();
        crate::support::eventually("the slot's copy", || {
            first.pg.run("SELECT pg_log_standby_snapshot()");
            first.wait();
            let mut session = standby.session();
            session.try_run("SELECT pg_sync_replication_slots()").is_ok()
                && session.number(
                    "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary",
                ) == 1
        });
    }
    first.apply("INSERT INTO note VALUES (2)");
    first.cut_off(&proxy);
    first.pg.run("INSERT INTO note VALUES (3)");
    standby.catch_up_with(&primary);
    let mut m = first.reconnected(&standby);
    assert_eq!(m.status("state"), "idle");
    m.pg.fails("55000", "SELECT ramal_wait()");

    primary.kill();
    standby.promote();
    proxy.clear();
    m.pg.run("INSERT INTO note VALUES (4)");
    if has_failover_slots {
        m.check();
        assert_eq!(m.status("transactions_applied"), "2");
    } else {
        m.halts("slot_lost|NULL|NULL");
        m.apply("SELECT ramal_resync(take_over => true)");
    }
    assert_eq!((m.notes(), &m.graph.checkpoint()["timeline"]), (json!([1, 2, 3, 4]), &json!(2)));
}
