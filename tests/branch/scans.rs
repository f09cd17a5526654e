//! Every kind of scan gives in a branch what it gives on a table with the same rows.

use crate::support::{Cluster, Database, Session, for_each_seed, skip};
use std::collections::BTreeSet;

/// `t` in a branch, and `copy`, a temporary table that gets the same writes.
fn twins(db: &Database, columns: &str, indexes: &[&str], row: &str) -> Session {
    let mut session = db.session();
    for (kind, table) in [("", "t"), ("TEMP", "copy")] {
        session.run(&format!("CREATE {kind} TABLE {table} (id int PRIMARY KEY, {columns}); INSERT INTO {table} SELECT g, {row} FROM generate_series(1, 3000) g"));
        indexes
            .iter()
            .for_each(|index| _ = session.run(&format!("CREATE INDEX ON {table} {index}")));
        session.run(&format!("VACUUM ANALYZE {table}"));
    }
    session.run("SELECT ramal_begin('b', track_reads => false)");
    let names: Vec<&str> =
        columns.split(", ").map(|column| column.split(' ').next().unwrap()).collect();
    for table in ["t", "copy"] {
        session.run(&format!(
            "DELETE FROM {table} WHERE id % 7 = 0;
             UPDATE {table} SET ({}) = (SELECT {row} FROM (SELECT id * 31 % 2999 AS g) s) WHERE id % 3 = 0;
             INSERT INTO {table} SELECT g, {row} FROM generate_series(3001, 3300) g",
            names.join(", ")
        ));
    }
    session
}

/// `§` stands for the table. `plan` must be part of the query's plan in the branch.
fn assert_same(session: &mut Session, plan: &str, query: &str) {
    let explained = session.rows(&format!("EXPLAIN {}", query.replace('§', "t"))).join("\n");
    assert!(explained.contains(plan), "{query}\n{explained}");
    let expected = session.rows(&query.replace('§', "copy"));
    assert!(!expected.is_empty() && expected != ["0"], "{query}");
    assert_eq!(session.rows(&query.replace('§', "t")), expected, "{query}");
}

const BTREES: [&str; 5] = [
    "(n DESC NULLS LAST, id)",
    "(s) INCLUDE (n)",
    "(lower(s), id)",
    "(n) WHERE id < 100",
    "(hashtext(s), id)",
];
const ROW: &str = "nullif(g % 50, 13), md5(g::text)";

fn check_btree_scans(session: &mut Session) {
    session.run("SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET enable_hashjoin = off; SET enable_nestloop = off");
    for (plan, query) in [
        ("Index Scan", "SELECT * FROM § WHERE id BETWEEN 2900 AND 3100 ORDER BY id"),
        ("Backward", "SELECT * FROM § WHERE id = ANY ('{3,4,7,9,3005}') ORDER BY id DESC"),
        ("Index Only", "SELECT n, id FROM § ORDER BY n DESC NULLS LAST, id"),
        ("Index Only", "SELECT n, id FROM § WHERE n IS NULL ORDER BY n DESC NULLS LAST, id"),
        ("Index Only", "SELECT DISTINCT s FROM § WHERE s < '2' ORDER BY s"),
        ("Index", "SELECT id FROM § WHERE (lower(s), id) > ('f', 5) ORDER BY lower(s), id"),
        ("Index", "SELECT id FROM § ORDER BY hashtext(s), id"),
        ("Merge Join", "SELECT count(*), sum(a.id * b.id::int8) FROM § a JOIN § b ON a.s = b.s"),
        ("Index", "SELECT min(id), max(id) FROM §"),
    ] {
        assert_same(session, plan, query);
    }
    session.run("RESET ALL; SELECT ramal_checkout('b')");
}

#[test]
fn btrees_merge_in_order() {
    let db = Database::new();
    check_btree_scans(&mut twins(&db, "n int, s text", &BTREES, ROW));
}

#[test]
fn an_index_without_a_twin_still_answers_and_enforces() {
    let db = Database::new();
    let mut session = twins(&db, "n int, s text", &[], ROW);
    // A writer that stays open keeps the twins of the new indexes from being built.
    let (mut main, mut writer) = (db.session(), db.session());
    BTREES.iter().for_each(|index| _ = main.run(&format!("CREATE INDEX ON t {index}")));
    main.run("CREATE UNIQUE INDEX ON t (s) WHERE id % 3 <> 0");
    writer.run("BEGIN");
    let twin = writer
        .value("SELECT oid::regclass FROM pg_class WHERE relname LIKE '%twin' AND relkind = 'r'");
    writer.run(&format!("LOCK {twin} IN ROW EXCLUSIVE MODE"));
    check_btree_scans(&mut session);
    session.fails("23505", "UPDATE t SET s = md5('3001') WHERE id = 3002");
    session.fails("23505", "UPDATE t SET s = md5('1') WHERE id = 3002");
    assert_eq!(main.value("SELECT count(*) FROM ramal.twin_index"), "0");
}

#[test]
fn other_index_types_and_bitmaps_see_the_branch() {
    let db = Database::new();
    let indexes = [
        "USING gin (tags)",
        "USING gist (spot)",
        "USING spgist (s)",
        "USING hash (n)",
        "USING brin (m)",
    ];
    let mut session = twins(
        &db,
        "tags int[], spot point, s text, n int, m int",
        &indexes,
        "ARRAY[g % 10, g % 17], point(g * 37 % 1009, g * 0.731), md5(g::text), g % 50, g",
    );
    let mut other = db.session();
    other.run("SELECT ramal_begin('other'); UPDATE t SET tags = '{3}', n = 7, m = 5, spot = '(1,1)' WHERE id < 500");
    session.run("SET enable_seqscan = off");
    for (plan, condition) in [
        ("tags", "tags @> '{3}'"),
        ("spot", "spot <@ box '(0,0),(400,900)'"),
        ("t_s_", "s < 'a'"),
        ("t_n_", "n = 7"),
        ("t_m_", "m < 400"),
        ("BitmapOr", "n = 7 OR tags && '{4}'"),
    ] {
        assert_same(
            &mut session,
            plan,
            &format!("SELECT count(*), sum(id) FROM § WHERE {condition}"),
        );
    }
    assert_same(&mut session, "Bitmap", "SELECT count(*) FROM § WHERE tags @> '{3}'");
    assert_same(
        &mut session,
        "Order By",
        "SELECT spot <-> '(500,700)' FROM § ORDER BY spot <-> '(500,700)' LIMIT 200",
    );
}

#[test]
fn a_lossy_distance_order_is_exact() {
    let db = Database::new();
    let mut session = twins(
        &db,
        "disc circle",
        &["USING gist (disc)"],
        "circle(point(g * 37 % 1009, g * 0.731), g % 9)",
    );
    session.run("SET enable_seqscan = off");
    assert_same(
        &mut session,
        "Order By",
        "SELECT disc <-> point '(500,700)' FROM § ORDER BY disc <-> point '(500,700)' LIMIT 200",
    );
}

#[test]
fn a_vector_search_finds_the_branchs_rows() {
    let db = Database::new();
    if db.session().try_run("CREATE EXTENSION vector").is_err() {
        return skip("pgvector is not installed");
    }
    let mut session = twins(
        &db,
        "v vector(2)",
        &["USING hnsw (v vector_l2_ops)"],
        "ARRAY[g * 37 % 1009, g * 0.731]",
    );
    session.run("SET enable_seqscan = off; SET hnsw.ef_search = 400");
    assert_same(
        &mut session,
        "Order By",
        "SELECT v <-> '[500,2200]' FROM § ORDER BY v <-> '[500,2200]' LIMIT 30",
    );
}

#[test]
fn cursors_scroll_both_ways() {
    let db = Database::new();
    let mut session = twins(&db, "n int, s text", &BTREES, ROW);
    for (setting, query) in [
        ("seqscan", "SELECT id FROM t WHERE id > 2970 AND id < 3020 ORDER BY id"),
        ("indexscan", "SELECT id FROM t WHERE id % 100 < 2"),
    ] {
        for_each_seed(5, 50, |rng| {
            session.run(&format!("BEGIN; SET LOCAL enable_{setting} = off; SET LOCAL enable_bitmapscan = off; DECLARE c SCROLL CURSOR FOR {query}"));
            let (rows, mut at) = (session.rows(query), 0);
            for _ in 0..60 {
                let step = rng.i32(-25..=25);
                at = (at + step).clamp(0, rows.len() as i32 + 1);
                let expected = rows.get((at - 1) as usize).cloned();
                assert_eq!(session.rows(&format!("FETCH RELATIVE {step} FROM c")).pop(), expected);
            }
            session.run("ROLLBACK");
        });
    }
}

#[test]
fn addresses_and_cursors_lead_to_the_branchs_rows() {
    let db = Database::new();
    let mut session = twins(&db, "n int, s text", &[], ROW);
    assert_same(
        &mut session,
        "Tid Scan",
        "SELECT id FROM § WHERE ctid = ANY (ARRAY(SELECT ctid FROM § WHERE id < 10)) ORDER BY 1",
    );
    session.run("SET enable_seqscan = off");
    assert_same(&mut session, "Tid Range", "SELECT count(*) FROM § WHERE ctid > '(0,0)'");
    session.run("BEGIN; DECLARE c CURSOR FOR SELECT * FROM t WHERE id = 1; FETCH c");
    session.run("UPDATE t SET n = 1000 WHERE CURRENT OF c; UPDATE t SET n = n + 1 WHERE CURRENT OF c; COMMIT");
    assert_eq!(session.value("SELECT n FROM t WHERE id = 1"), "1001");
}

#[test]
fn keys_of_any_type_hide_mains_rows() {
    for key in [
        "g::text",
        "md5(g::text)::uuid",
        "g::numeric(10, 2)",
        "g::float8",
        "repeat('x', 2000) || g",
        "ARRAY[g]",
    ] {
        let db = Database::with(&format!(
            "CREATE TABLE t AS SELECT {key} AS k, g % 2 AS j, g AS n FROM generate_series(1, 2000) g; ALTER TABLE t ADD PRIMARY KEY (k, j)"
        ));
        let mut session = db.session();
        session.run("SELECT ramal_begin('b'); UPDATE t SET n = -n WHERE n % 3 = 0; DELETE FROM t WHERE n > 1500");
        let expected = (1..=2000)
            .filter(|n| n % 3 == 0 || *n <= 1500)
            .map(|n| if n % 3 == 0 { -n } else { n })
            .sum::<i64>();
        assert_eq!(session.number("SELECT sum(n) FROM t"), expected, "{key}");
        session.run("SELECT ramal_merge('b')");
        assert_eq!(session.number("SELECT sum(n) FROM t"), expected, "{key}");
    }
}

#[test]
fn parallel_plans_run_on_unchanged_tables_and_stay_right_on_changed_ones() {
    let db = Database::with(
        "CREATE TABLE big AS SELECT g AS id FROM generate_series(1, 50000) g; ALTER TABLE big ADD PRIMARY KEY (id);
         CREATE TABLE rate (id int PRIMARY KEY, n int); INSERT INTO rate VALUES (1, 1); ANALYZE;
         CREATE FUNCTION rate() RETURNS int STABLE PARALLEL SAFE LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT n FROM rate); END'",
    );
    let mut session = db.session();
    session.run("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0; SET parallel_leader_participation = off");
    session.run("SELECT ramal_begin('b'); UPDATE rate SET n = 2");
    let launched = |session: &mut Session| {
        session
            .rows("EXPLAIN ANALYZE SELECT count(*) FROM big")
            .iter()
            .any(|line| line.contains("Workers Launched") && !line.ends_with('0'))
    };
    assert!(launched(&mut session));
    assert_eq!(session.number("SELECT sum(rate()) FROM big WHERE id % 100 = 0"), 1000);
    assert_eq!(session.rows("SELECT id FROM big WHERE id + 0 = 7"), ["7"]);
    session.run("DELETE FROM big WHERE id > 40000");
    assert_eq!(session.number("SELECT count(*) FROM big"), 40000);
    db.session().run("DELETE FROM big WHERE id = 7");
    assert_eq!(crate::stale_rows(&mut session), [r#"big|{"id": 7}|deleted|read"#]);
}

#[test]
fn a_recheck_after_a_concurrent_update_can_scan_a_bitmap() {
    let db = Database::new();
    let mut first = twins(&db, "n int, s text", &["(n)"], ROW);
    let mut second = db.session();
    first.run("BEGIN; UPDATE t SET n = 7 WHERE id = 1");
    second.run("SELECT ramal_checkout('b'); SET enable_seqscan = off; SET enable_indexscan = off");
    let waiting = second.spawn_blocked("UPDATE t SET s = (SELECT count(o.s) FROM t o WHERE o.n = t.n AND o.id > 1) WHERE id = 1 RETURNING s");
    first.run("COMMIT");
    assert_eq!(waiting.succeeds().1.lines(), first.rows("SELECT count(*) FROM copy WHERE n = 7"));
}

/// From some thousands of rows on, a branch's storage is read from end to end, other branches' rows among them.
#[test]
fn large_branches_stay_apart_and_scroll_in_one_order() {
    for key in ["g - 10000", "g::int8 * 1000003", "md5(g::text)", "g / 10.0"] {
        let db = Database::with(&format!(
            "CREATE TABLE t AS SELECT {key} AS id, g, 0 AS n FROM generate_series(1, 20000) g;
             ALTER TABLE t ADD PRIMARY KEY (id)"
        ));
        let (mut even, mut third) = (db.session(), db.session());
        even.run("SELECT ramal_begin('even'); UPDATE t SET n = 1 WHERE g % 2 = 0");
        third.run("SELECT ramal_begin('third'); UPDATE t SET n = 2 WHERE g % 3 = 0");
        even.run("DELETE FROM t WHERE g % 10 = 0");
        let totals = "SELECT count(*), count(DISTINCT id), sum(n) FROM t";
        assert_eq!(even.value(totals), "18000|18000|8000", "{key}");
        assert_eq!(third.value(totals), "20000|20000|13332", "{key}");

        even.run("BEGIN; DECLARE c SCROLL CURSOR FOR SELECT g FROM t");
        let forward = even.rows("FETCH ALL FROM c");
        assert_eq!(forward.len(), 18000);
        assert!(even.rows("FETCH BACKWARD ALL FROM c").iter().eq(forward.iter().rev()), "{key}");
        assert!(even.rows("FETCH ALL FROM c") == forward, "{key}");
    }
}

/// Postgres starts a scan of a heap that is large beside its buffers wherever the last one stopped.
#[test]
fn a_held_cursor_returns_each_row_of_a_large_branch_once() {
    let cluster = Cluster::new(&["shared_buffers = 2MB"]);
    let db = cluster.database();
    let mut branch = db.session();
    branch.run("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 30000)");
    branch.run("SELECT ramal_begin('b'); UPDATE t SET n = 1");
    branch.run("BEGIN; DECLARE c SCROLL CURSOR WITH HOLD FOR SELECT id FROM t");
    let mut ids: BTreeSet<String> = branch.rows("FETCH 15000 FROM c").into_iter().collect();
    branch.run("COMMIT");
    ids.extend(branch.rows("FETCH ALL FROM c"));
    assert_eq!(ids.len(), 30000);
}
