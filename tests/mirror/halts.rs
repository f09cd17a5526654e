//! Each halt: what causes it, what the graph holds meanwhile, and the way out.

use serde_json::json;

use crate::fixture::{Mirror, NOTES, private};
use crate::support::{ArcadeEndpoint, Proxy, ProxyFault};

const DROP_SLOT: &str = "SELECT pg_drop_replication_slot(slot_name) FROM ramal.mirror_status";

#[test]
fn a_truncate_halts_after_what_came_before_and_across_a_restart() {
    let (mut first, _proxy, cluster) = private(&[]);
    for step in [
        "INSERT INTO note VALUES (2)",
        "INSERT INTO note VALUES (3); TRUNCATE note",
        "INSERT INTO note VALUES (4)",
    ] {
        first.pg.run(step);
    }
    first.halts("truncate_halt|note|truncate");
    let checkpoint = first.graph.checkpoint();
    cluster.restart();
    let mut m = first.reconnected(&cluster);
    m.halts("truncate_halt|note|truncate");
    m.pg.fails("RM005", "SELECT ramal_cypher('RETURN 1')");
    assert_eq!((m.notes(), m.graph.checkpoint()), (json!([1, 2]), checkpoint));

    m.pg.run("SELECT ramal_resume()");
    m.halts("truncate_halt|note|truncate");
    m.apply("SELECT ramal_mirror('note', on_truncate => 'mirror'), ramal_resume()");
    assert_eq!(m.notes(), json!([4]));
}

#[test]
fn a_truncate_is_accepted_once_by_a_resync_and_not_by_a_migration() {
    let mut m = Mirror::of(NOTES);
    m.pg.run("ALTER TABLE note ADD n int; TRUNCATE note");
    m.halts("truncate_halt|note|truncate");
    assert_eq!(m.notes(), json!([1]));
    m.apply("SELECT ramal_resync('note')");
    m.pg.run("TRUNCATE note");
    m.halts("truncate_halt|note|truncate");
    m.pg.run("SELECT ramal_unmirror('note')");
    m.wait();
    assert_eq!((m.status("state"), m.slots()), ("idle".into(), 0));
}

#[test]
fn a_row_without_a_tenant_halts_until_it_is_mended() {
    let mut m = Mirror::unmapped(&format!("{NOTES}; INSERT INTO note VALUES (2, NULL)"));
    m.pg.run("SELECT ramal_mirror('note', tenant_column => 'org')");
    m.halts("tenant_required|note|copy");
    m.apply("UPDATE note SET org = 'a'; SELECT ramal_resync('note')");
    for (change, op) in [
        ("INSERT INTO note VALUES (3, '')", "insert"),
        ("UPDATE note SET org = E' \\t' WHERE id = 1", "update"),
    ] {
        m.pg.run(change);
        m.halts(&format!("tenant_required|note|{op}"));
        assert_eq!(m.graph.column("MATCH (n:note) RETURN DISTINCT n.org"), json!(["a"]));
        m.pg.run("UPDATE note SET org = 'a'");
        m.apply("SELECT ramal_resync('note')");
    }
}

#[test]
fn a_halt_late_in_a_large_transaction_leaves_none_of_it() {
    let mut m = Mirror::unmapped(NOTES);
    m.apply("SELECT ramal_mirror('note', tenant_column => 'org')");
    m.pg.run("INSERT INTO note SELECT i, CASE WHEN i < 9000 THEN 'a' END FROM generate_series(2, 9000) i");
    m.halts("tenant_required|note|insert");
    assert_eq!(m.notes(), json!([1]));
}

#[test]
fn a_change_without_its_key_halts() {
    let mut m = Mirror::of(NOTES);
    m.apply("ALTER TABLE note REPLICA IDENTITY NOTHING; INSERT INTO note VALUES (2)");
    m.pg.run("DELETE FROM note WHERE id = 1");
    m.halts("missing_primary_key|note|delete");
    m.apply("ALTER TABLE note REPLICA IDENTITY DEFAULT; SELECT ramal_resume()");
    assert_eq!(m.notes(), json!([2]));
}

#[test]
fn a_key_or_a_row_that_arcadedb_cannot_hold_halts() {
    let mut m =
        Mirror::of("CREATE TABLE t (day date, name text, body text, PRIMARY KEY (day, name))");
    for row in ["('infinity', 'a')", "('2020-01-01', repeat('x', 20000))"] {
        m.pg.run(&format!("INSERT INTO t VALUES {row}"));
        m.halts("unsupported_value|t|insert");
        m.apply("DELETE FROM t; SELECT ramal_resync('t')");
    }
    m.pg.run("INSERT INTO t VALUES ('2020-01-01', 'a', repeat('x', 65 << 20))");
    m.halts("transaction_too_large|t|insert");
    m.apply("SELECT ramal_mirror('t', skip => '{body}'), ramal_resync()");
}

#[test]
fn a_transaction_that_arcadedb_refuses_as_too_large_is_copied_instead() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    proxy.always_on("[2]", ProxyFault::Status(413));
    m.pg.run("INSERT INTO note VALUES (2)");
    m.halts("transaction_too_large|note|NULL");
    proxy.clear();
    m.apply("SELECT ramal_resync()");
}

#[test]
fn a_refused_transaction_is_singled_out_of_its_batch() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    m.cut_off(&proxy);
    for (id, body) in [(2, "fine"), (3, "fine"), (4, "poison"), (5, "fine")] {
        m.pg.run(&format!("INSERT INTO note VALUES ({id}, 'a', '{body}')"));
    }
    proxy.always_on("poison", ProxyFault::Echo(500));
    m.halts("sink_failed|note|NULL");
    assert_eq!(
        (m.notes(), m.status("cause")),
        (json!([1, 2, 3]), "HTTP 500, CommandExecutionException".into())
    );
    proxy.clear();
    m.apply("SELECT ramal_resume()");
}

#[test]
fn a_refusal_of_the_last_rows_of_a_copy_names_their_table() {
    // One is inserted in SQL, the other in Cypher.
    for column in ["text DEFAULT 'poison'", "text[] DEFAULT '{poison}'"] {
        let (mut m, proxy) = Mirror::behind_proxy(NOTES);
        proxy.always_on("poison", ProxyFault::Echo(500));
        m.pg.run(&format!(
            "CREATE TABLE a (id int PRIMARY KEY, body {column}); CREATE TABLE b (id int PRIMARY KEY);
             INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); SELECT ramal_mirror_schema('public')"
        ));
        m.halts("sink_failed|a|copy");
        proxy.clear();
        m.apply("SELECT ramal_resume()");
    }
}

#[test]
fn a_lost_slot_halts_and_a_new_one_never_resumes_past_the_gap() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    m.cut_off(&proxy);
    let slot = m.status("slot_name");
    m.pg.run(DROP_SLOT);
    m.pg.run("INSERT INTO note VALUES (2)");
    proxy.clear();
    m.halts("slot_lost|NULL|NULL");
    assert!(m.pg.fails("RM005", "SELECT ramal_resync()").hint.contains("take_over"));

    assert!(
        m.pg.try_run(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'ramal')"))
            .is_err()
    );
    m.pg.run(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
    m.pg.run("INSERT INTO note VALUES (3); SELECT ramal_resume()");
    m.halts("checkpoint_behind|NULL|NULL");
    assert_eq!(m.notes(), json!([1]));
    m.apply("SELECT ramal_resync(take_over => true)");
}

#[test]
fn an_invalidated_slot_halts() {
    let (mut m, proxy, _cluster) = private(&["max_slot_wal_keep_size = 1"]);
    m.cut_off(&proxy);
    for id in 2..5 {
        m.pg.run(&format!("INSERT INTO note VALUES ({id}); SELECT pg_switch_wal()"));
        m.pg.run("CHECKPOINT");
    }
    proxy.clear();
    m.halts("slot_lost|NULL|NULL");
    m.apply("SELECT ramal_resync(take_over => true)");
}

#[test]
fn a_graph_from_a_backup_halts() {
    let mut m = Mirror::of(NOTES);
    let older = m.graph.checkpoint();
    m.apply("INSERT INTO note VALUES (2)");
    m.wait();
    m.graph.sql(&format!("UPDATE RamalCheckpoint CONTENT {older}; DELETE FROM note WHERE id = 2"));
    m.halts("checkpoint_behind|NULL|NULL");
    m.apply("SELECT ramal_resync()");
}

#[test]
fn postgres_from_a_backup_halts_even_once_its_wal_has_passed_the_checkpoint() {
    let (mut first, proxy, cluster) = private(&[]);
    let backup = crate::support::private_path("backup");
    cluster.stop();
    crate::support::copy_directory(&cluster.data_directory(), &backup);
    cluster.start();
    first.pg = first.db.session();
    first.apply("INSERT INTO note VALUES (2)");
    cluster.stop();
    crate::support::copy_directory(&backup, &cluster.data_directory());
    proxy.always(ProxyFault::Reset);
    cluster.start();
    let mut m = first.reconnected(&cluster);
    m.pg.run("INSERT INTO note SELECT generate_series(10, 500)");
    assert!(
        m.pg.number("SELECT pg_current_wal_lsn() - '0/0'")
            > m.graph.checkpoint()["lsn"].as_i64().unwrap()
    );
    proxy.clear();
    m.halts("checkpoint_ahead|NULL|NULL");
    m.pg.fails("RM005", "SELECT ramal_resync()");
    assert_eq!(m.notes(), json!([1, 2]));
    m.apply("SELECT ramal_resync(take_over => true)");
}

#[test]
fn a_clone_never_touches_the_graph_unless_it_takes_over() {
    let (mut source, _proxy, cluster) = private(&[]);
    let copy = cluster.base_backup(&[]);
    copy.start();
    let mut clone = source.reconnected(&copy);
    clone.halts("slot_lost|NULL|NULL");
    clone.pg.fails("RM005", "SELECT ramal_resync('note')");
    clone.pg.run("DELETE FROM note; SELECT ramal_unmirror('note')");
    clone.wait();
    clone.pg.run("SELECT ramal_mirror('note')");
    clone.halts("foreign_checkpoint|NULL|NULL");
    source.apply("INSERT INTO note VALUES (2)");

    clone.apply("INSERT INTO note VALUES (7); SELECT ramal_resync(take_over => true)");
    source.pg.run("INSERT INTO note VALUES (3)");
    source.halts("foreign_checkpoint|NULL|NULL");
    assert_eq!(source.notes(), json!([7]));
}

#[test]
fn of_two_servers_with_the_same_slot_one_keeps_the_graph_and_the_other_halts() {
    let (first, _proxy, original) = private(&[]);
    let snapshot = original.base_backup(&[]);
    original.stop();
    crate::support::copy_directory(&original.data_directory(), &snapshot.data_directory());
    snapshot.configure(&[&format!("port = {}", snapshot.port)]);
    let mut rivals = [&original, &snapshot].map(|cluster| {
        cluster.start();
        first.reconnected(cluster)
    });
    for id in 2..40 {
        rivals[id % 2].pg.run(&format!("INSERT INTO note VALUES ({id})"));
    }
    let outcomes = rivals.each_mut().map(|m| m.pg.try_run("SELECT ramal_wait()").is_ok());
    assert_ne!(outcomes[0], outcomes[1]);
    rivals[usize::from(outcomes[1])].check();
    let loser = rivals[usize::from(outcomes[0])].status("state, reason");
    assert!(loser.starts_with("halted|checkpoint_"), "{loser}");
}

#[test]
fn another_database_cannot_share_the_graph() {
    let (mut owner, mut other) = (Mirror::of(NOTES), Mirror::unmapped(NOTES));
    other.set("ramal.arcadedb_database", &owner.db.name);
    other.pg.run("INSERT INTO note VALUES (2); SELECT ramal_mirror('note')");
    other.halts("foreign_checkpoint|NULL|NULL");
    other.reset("ramal.arcadedb_database");
    other.apply("SELECT ramal_resume()");
    owner.check();
}

#[test]
fn records_that_ramal_did_not_write_are_never_overwritten() {
    let mut m = Mirror::unmapped(&format!(
        "{NOTES}; CREATE TABLE reply (id int PRIMARY KEY, note_id int REFERENCES note)"
    ));
    m.graph.create();
    m.graph.cypher("CREATE (:note {id: 9})-[:NOTE]->(:note {id: 8})");
    m.pg.run("SELECT ramal_mirror('note'), ramal_mirror('reply')");
    m.halts("label_in_use|note|NULL");
    m.pg.run("SELECT ramal_resync(take_over => true)");
    m.halts("label_in_use|note|NULL");
    m.pg.run("SELECT ramal_mirror('note', label => 'Memo'), ramal_resume()");
    m.halts("label_in_use|reply|NULL");
    m.pg.run("SELECT ramal_mirror_edge('reply', 'reply_note_id_fkey', 'TO'), ramal_resume()");
    m.wait();
    assert_eq!(m.graph.count("(:Memo)"), 1);
    m.pg.run("SELECT ramal_unmirror('note'), ramal_unmirror('reply')");
    m.wait();
    assert_eq!((m.graph.count("(n)"), m.graph.count("(:note)-[:NOTE]->(:note)")), (2, 1));
}

#[test]
fn an_old_or_unsynced_arcadedb_or_a_newer_checkpoint_halts() {
    let (mut m, proxy) = (Mirror::unmapped(NOTES), Proxy::to(&ArcadeEndpoint::shared()));
    m.set("ramal.arcadedb_url", &proxy.url);
    proxy.always(ProxyFault::Rewrite("\"version\":\"", "\"version\":\"26.10.1 "));
    m.pg.run("SELECT ramal_mirror('note')");
    m.halts("sink_unsupported|NULL|NULL");

    proxy.always_on("ALTER DATABASE", ProxyFault::Status(403));
    m.pg.run("SELECT ramal_resume()");
    m.halts("sink_not_durable|NULL|NULL");
    m.graph.sql("ALTER DATABASE `arcadedb.txWalFlush` 1");
    m.apply("SELECT ramal_resume()");

    assert_eq!(
        (&m.graph.checkpoint()["version"], &m.graph.checkpoint()["format"]),
        (&json!(env!("CARGO_PKG_VERSION")), &json!(1))
    );
    m.graph.sql("UPDATE RamalCheckpoint SET format = 2, stamp = 0");
    m.halts("checkpoint_too_new|NULL|NULL");
}

#[test]
fn past_the_wal_limit_the_slot_is_dropped_and_a_halt_stays_a_halt() {
    let (mut m, proxy, cluster) = private(&["ramal.max_retained_wal = 1MB"]);
    let flood = "CREATE TEMP TABLE IF NOT EXISTS t (); SELECT pg_logical_emit_message(true, 'x', repeat('x', 2 << 20))";
    m.cut_off(&proxy);
    m.pg.run(&format!("INSERT INTO note VALUES (2); {flood}"));
    m.wait_for_status(
        "state, slot_name, retained_wal, hint LIKE '%slot has been dropped%'",
        "retrying|NULL|0|t",
    );
    assert!(cluster.log().contains("passed ramal.max_retained_wal"));
    proxy.clear();
    m.check();

    m.pg.run("TRUNCATE note");
    m.halts("truncate_halt|note|truncate");
    m.pg.run(flood);
    m.wait_for_status("slot_name", "NULL");
    m.halts("truncate_halt|note|truncate");
    assert_eq!(m.notes(), json!([1, 2]));
    m.apply("SELECT ramal_resume()");
}
