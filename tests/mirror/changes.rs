//! Each kind of change to a row, and whole transactions.

use serde_json::json;

use crate::fixture::{Mirror, TOASTED};
use crate::support::{Cluster, eventually, within};

const FAMILY: &str = "
    CREATE TABLE parent (id int PRIMARY KEY, name text, body text);
    CREATE TABLE child (id int PRIMARY KEY, parent_id int REFERENCES parent ON UPDATE CASCADE ON DELETE CASCADE, body text);
    INSERT INTO parent VALUES (1, 'one'), (2, 'two');
    INSERT INTO child VALUES (10, 1), (11, 1), (20, 2), (30, NULL)";

#[test]
fn existing_rows_are_copied_and_changes_follow() {
    let mut m = Mirror::of(FAMILY);
    let children = "MATCH (c:child)-[:PARENT]->(p:parent) RETURN [c.id, p.name] ORDER BY c.id";
    assert_eq!(m.graph.column(children), json!([[10, "one"], [11, "one"], [20, "two"]]));
    m.apply("INSERT INTO child VALUES (40, 2); UPDATE child SET parent_id = 2 WHERE id = 10; DELETE FROM child WHERE id = 20");
    m.apply(
        "UPDATE parent SET name = NULL WHERE id = 1; UPDATE child SET parent_id = 1 WHERE id = 30",
    );
    assert_eq!(m.graph.column(children), json!([[10, "two"], [11, null], [30, null], [40, "two"]]));
    m.apply("DELETE FROM parent WHERE id = 1");
    assert_eq!((m.graph.count("(:child)"), m.graph.count("()-[:PARENT]->()")), (2, 2));
    m.wait_for_status(
        "state, transactions_applied, rows_applied, lag_bytes, reason",
        "streaming|3|8|0|NULL",
    );
}

#[test]
fn the_comparison_itself_sees_each_kind_of_difference() {
    let m = Mirror::of(FAMILY);
    m.graph.cypher("MATCH (p:parent {id: 1}) SET p.name = 'other', p.more = 1");
    m.graph.cypher("MATCH (:child {id: 20})-[e]->() DELETE e");
    m.graph.cypher("MATCH (c:child {id: 30}) DELETE c CREATE (:stranger)");
    let expected = [
        "extra 1 records of stranger",
        "missing child(20) -PARENT-> parent(2)",
        "missing child(30)(30,,)",
        "extra parent(1) property more",
        "missing parent(1)(1,one,)",
        "extra parent(1)(1,other,)",
    ];
    assert_eq!(m.differences(), expected);
}

#[test]
fn a_commit_arrives_without_anyone_waiting_for_it() {
    let cluster = Cluster::new(&["max_prepared_transactions = 1"]);
    let mut m = Mirror::on(&cluster, FAMILY).mapped();
    m.pg.run("INSERT INTO parent VALUES (3)");
    eventually("a commit", || m.graph.count("(:parent)") == 3);
    m.pg.run("SET synchronous_commit = off; INSERT INTO parent VALUES (4)");
    eventually("an asynchronous commit", || m.graph.count("(:parent)") == 4);
    m.pg.run("BEGIN; INSERT INTO parent VALUES (5); PREPARE TRANSACTION 'mirrored'");
    m.check();
    assert_eq!(m.graph.count("(:parent)"), 4);
    m.pg.run("COMMIT PREPARED 'mirrored'");
    eventually("a prepared commit", || m.graph.count("(:parent)") == 5);
}

#[test]
fn waiting_covers_asynchronous_commits_and_returns_the_checkpoint() {
    let mut m = Mirror::of(FAMILY);
    m.pg.run("SET synchronous_commit = off");
    for id in 3..40 {
        let before = m.pg.number(&format!(
            "INSERT INTO parent VALUES ({id}) RETURNING pg_current_wal_insert_lsn() - '0/0'"
        ));
        let returned = m.pg.number("SELECT ramal_wait() - '0/0'");
        assert_eq!(m.graph.count("(:parent)"), id);
        assert!(before < returned && returned <= m.graph.checkpoint()["lsn"].as_i64().unwrap());
    }
}

#[test]
fn an_update_keeps_a_toasted_value_that_it_leaves_alone() {
    for identity in ["DEFAULT", "FULL"] {
        let mut m =
            Mirror::of(&format!("{FAMILY}; ALTER TABLE parent REPLICA IDENTITY {identity}"));
        m.apply(&format!("UPDATE parent SET body = {TOASTED}"));
        m.apply("UPDATE parent SET name = 'renamed' WHERE id = 1");
        m.apply("UPDATE parent SET id = 7 WHERE id = 2");
        m.apply(&format!(
            "INSERT INTO parent VALUES (3, 'x', {TOASTED}); UPDATE parent SET id = 4 WHERE id = 3"
        ));
        let sizes = m.graph.column("MATCH (p:parent) RETURN [p.id, size(p.body)] ORDER BY p.id");
        assert_eq!(sizes, json!([[1, 12800], [4, 12800], [7, 12800]]), "{identity}");
        assert_eq!(m.graph.count("(:child {id: 20})-[:PARENT]->(:parent {id: 7})"), 1);
    }
}

#[test]
fn a_toasted_key_finds_its_vertex() {
    let mut m = Mirror::of(
        "CREATE TABLE t (id text PRIMARY KEY, n int); ALTER TABLE t ALTER id SET STORAGE EXTERNAL",
    );
    m.apply(&format!("INSERT INTO t VALUES (left({TOASTED}, 2500), 1)"));
    m.apply("UPDATE t SET n = 2");
    assert_eq!(m.graph.column("MATCH (n:t) RETURN n.n"), json!([2]));
    m.apply("DELETE FROM t");
}

#[test]
fn rows_trade_keys() {
    let mut m = Mirror::of(FAMILY);
    m.apply(&format!("UPDATE parent SET body = {TOASTED} || id"));
    m.apply("UPDATE parent SET id = 9 WHERE id = 1; UPDATE parent SET id = 1 WHERE id = 2; UPDATE parent SET id = 2 WHERE id = 9");
    assert_eq!(
        m.graph.column("MATCH (:child {id: 20})-->(p) RETURN [p.id, p.name]"),
        json!([[1, "two"]])
    );
    m.apply("DELETE FROM parent WHERE id = 1; UPDATE parent SET id = 1; INSERT INTO parent VALUES (2, 'new')");
}

#[test]
fn a_row_moves_between_tenants_whole() {
    let mut m = Mirror::unmapped(&format!(
        "CREATE TABLE doc (id int PRIMARY KEY, org text, body text, parent_id int REFERENCES doc ON UPDATE CASCADE);
         INSERT INTO doc VALUES (1, 'a', {TOASTED}, NULL), (2, 'a', NULL, 1)"
    ));
    m.apply("SELECT ramal_mirror('doc', tenant_column => 'org')");
    m.apply("UPDATE doc SET org = 'b', id = 5 WHERE id = 1");
    assert_eq!(m.graph.column("MATCH (d:doc {org: 'a'}) RETURN d.id"), json!([2]));
    assert_eq!(
        m.graph.value("MATCH (:doc {id: 2})-->(d:doc {org: 'b'}) RETURN size(d.body)"),
        12800
    );
    m.apply("DELETE FROM doc");
}

#[test]
fn what_is_rolled_back_or_not_mirrored_never_arrives() {
    let mut m = Mirror::of(FAMILY);
    m.pg.run("BEGIN; INSERT INTO parent VALUES (3); ROLLBACK");
    m.apply(
        "BEGIN; INSERT INTO parent VALUES (4); SAVEPOINT s; DELETE FROM parent; ROLLBACK TO s;
         CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1); TRUNCATE other;
         SELECT pg_logical_emit_message(true, 'ramal', 'truncate parent'); COMMIT",
    );
    assert_eq!(m.graph.column("MATCH (p:parent) RETURN p.id ORDER BY p.id"), json!([1, 2, 4]));
}

#[test]
fn changes_put_right_a_vertex_that_is_missing_or_in_the_way() {
    let mut m = Mirror::of(FAMILY);
    m.graph.cypher("MATCH (c:child) WHERE c.id IN [10, 11] DETACH DELETE c");
    m.graph.cypher("CREATE (:parent {id: 3, name: 'stale'})");
    m.apply("DELETE FROM child WHERE id = 10; UPDATE child SET body = 'x' WHERE id = 11; INSERT INTO parent VALUES (3)");
}

#[test]
fn many_new_rows_take_their_turn_among_the_other_changes() {
    let (mut m, proxy) = Mirror::behind_proxy(&format!(
        "{FAMILY}; CREATE TABLE a (id int PRIMARY KEY, v text); CREATE TABLE z (LIKE a INCLUDING ALL);
         INSERT INTO a VALUES (1, 'moves'), (2, 'goes'), (-1, 'stays')"
    ));
    m.apply("SELECT ramal_mirror('z', on_truncate => 'mirror')");
    let fill = |table, from: u32| {
        format!(
            "INSERT INTO {table} SELECT i, nullif('#1:' || i % 3, '#1:1') FROM generate_series({from}, {from} + 1499) i"
        )
    };
    let sessions = proxy.requests("/commit/");
    m.apply(&format!(
        "UPDATE a SET id = 0 WHERE id = 1; DELETE FROM a WHERE id = 2; {}; UPDATE a SET v = 'new' WHERE id IN (-1, 5);
         INSERT INTO child VALUES (40, 2); {}",
        fill("a", 1),
        fill("z", 1)
    ));
    assert!(proxy.requests("/commit/") > sessions, "the rows had requests of their own");
    m.apply(&format!("TRUNCATE z; {}", fill("z", 1000)));
    m.graph.cypher("CREATE (:a {id: 5000, v: 'in the way'})");
    m.apply(&fill("a", 4000));
}

#[test]
fn a_mirrored_truncate_is_in_step_with_the_changes_around_it() {
    let mut m = Mirror::of(FAMILY);
    m.pg.run("SELECT ramal_mirror('parent', on_truncate => 'mirror'), ramal_mirror('child', on_truncate => 'mirror')");
    m.apply("INSERT INTO child VALUES (50, 1); TRUNCATE child; INSERT INTO child VALUES (10, 2)");
    assert_eq!(m.graph.column("MATCH (c:child)-->(p) RETURN [c.id, p.id]"), json!([[10, 2]]));
    m.apply("TRUNCATE parent CASCADE; INSERT INTO parent VALUES (2, 'again')");
    assert_eq!(m.graph.count("(:parent)"), 1);
}

#[test]
fn a_large_transaction_goes_through_one_session_and_shows_at_once() {
    let (mut m, proxy) = Mirror::behind_proxy(FAMILY);
    let sessions = proxy.requests("/commit/");
    // Longer than a session may idle.
    m.set("ramal.faults", "mirror_in_transaction=sleep:2800");
    m.wait();
    m.pg.run("INSERT INTO child SELECT i, 1 + i % 2 FROM generate_series(100, 17099) i");
    eventually("the transaction", || {
        let children = m.graph.count("(:child)");
        assert!([4, 17_004].contains(&children), "{children} is half a transaction");
        children > 4
    });
    // A busy machine can let a session expire; it is then begun again, and still committed once.
    assert_eq!(proxy.requests("/commit/"), sessions + 1);
    assert_eq!(m.graph.count("()-[:PARENT]->()"), 17_003);
}

#[test]
fn the_slot_moves_on_while_only_other_tables_change() {
    let mut m = Mirror::of(FAMILY);
    m.pg.run("CREATE TABLE other AS SELECT generate_series(1, 20000) id");
    let end = m.pg.value("SELECT pg_current_wal_lsn()");
    let slot = "FROM pg_replication_slots WHERE database = current_database()";
    eventually("the slot to let the WAL go", || {
        m.pg.run("CHECKPOINT");
        let moved = format!("SELECT restart_lsn > '{end}' {slot}");
        within(std::time::Duration::from_secs(3), || m.pg.value(&moved) == "t")
    });
    let confirmed = m.pg.number(&format!("SELECT confirmed_flush_lsn - '0/0' {slot}"));
    assert!(confirmed <= m.graph.checkpoint()["lsn"].as_i64().unwrap());
}

#[test]
fn an_idle_advance_skips_no_transaction_that_is_still_open() {
    let mut m = Mirror::of(FAMILY);
    let mut slow = m.db.session();
    slow.run("BEGIN; INSERT INTO parent VALUES (3)");
    m.pg.run("CREATE TABLE other AS SELECT 1");
    m.wait();
    m.pg.run("SELECT pg_terminate_backend(pid) FROM ramal.mirror_status");
    m.wait();
    slow.run("COMMIT");
    m.check();
    assert_eq!(m.graph.count("(:parent)"), 3);
}

/// Each copy and each retry opens a new reader, which decodes all from that position again.
#[test]
fn the_slot_restarts_after_a_large_transaction_once_the_graph_is_past_it() {
    let (mut m, _proxy, _cluster) = crate::fixture::private(&[]);
    m.pg.run("CREATE TABLE other AS SELECT repeat('x', 1000) FROM generate_series(1, 20000)");
    let end = m.pg.value("SELECT pg_current_wal_lsn()");
    // One to pass it, one to pass the restart point, and one for each confirmation to be seen.
    (0..4).for_each(|_| m.wait());
    assert_eq!(
        m.pg.value(&format!("SELECT restart_lsn >= '{end}' FROM pg_replication_slots")),
        "t"
    );
}
