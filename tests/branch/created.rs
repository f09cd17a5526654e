//! An inserted row is its own shadow until it is replaced.

use crate::support::Session;
use crate::{CREDITS, shop, stale_rows, stored};

/// Settings that leave the planner one way to scan.
const SCANS: [&str; 3] = [
    "SET enable_seqscan = on; SET enable_indexscan = off; SET enable_bitmapscan = off",
    "SET enable_seqscan = off; SET enable_indexscan = on; SET enable_bitmapscan = off",
    "SET enable_seqscan = off; SET enable_indexscan = off; SET enable_bitmapscan = on",
];

fn insert(id: u32, credit: u32) -> String {
    format!("INSERT INTO customer (id, name, credit) VALUES ({id}, 'new', {credit})")
}

fn assert_new_rows(session: &mut Session, expected: &[&str]) {
    for scan in SCANS {
        session.run(scan);
        let sql = "SELECT id, credit FROM customer WHERE id > 3 ORDER BY id + 0";
        assert_eq!(session.rows(sql), expected, "{scan}");
        assert_eq!(
            session.number("SELECT count(id) FROM customer WHERE id > 3"),
            expected.len() as i64
        );
    }
}

#[test]
fn each_way_to_insert_stores_a_row_once() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(&insert(4, 1));
    branch.run(&format!("{} ON CONFLICT DO NOTHING", insert(5, 1)));
    branch.run("COPY customer (id, name) FROM PROGRAM 'seq -f %g,new 6 8' CSV");
    assert_eq!(stored(&mut main), "5|0|0|0");
    assert_eq!(main.number("SELECT changed FROM ramal_merge('b')"), 5);
}

#[test]
fn it_hides_mains_later_row_whatever_becomes_of_it() {
    let (_db, mut main, mut branch) = shop("");
    (4..=7).for_each(|id| _ = branch.run(&insert(id, 1)));
    (4..=7).for_each(|id| _ = main.run(&insert(id, 2)));
    main.run("VACUUM customer");
    assert_new_rows(&mut branch, &["4|1", "5|1", "6|1", "7|1"]);
    let changes = "UPDATE customer SET credit = 3 WHERE id = 5; DELETE FROM customer WHERE id = 6;
                   UPDATE customer SET id = 8 WHERE id = 7";
    branch.run(&format!("BEGIN; SAVEPOINT s; {changes}; ROLLBACK TO s; COMMIT"));
    assert_new_rows(&mut branch, &["4|1", "5|1", "6|1", "7|1"]);
    branch.run(changes);
    main.run("VACUUM");
    assert_new_rows(&mut branch, &["4|1", "5|3", "8|1"]);
    branch.run(&insert(6, 4));
    assert_new_rows(&mut branch, &["4|1", "5|3", "6|4", "8|1"]);
    let taken: Vec<_> =
        (4..=7).map(|id| format!(r#"customer|{{"id": {id}}}|taken|written"#)).collect();
    assert_eq!(stale_rows(&mut main), taken);
}

#[test]
fn many_of_them_hide_mains_later_rows_beside_changed_ones() {
    let rows = |from, credit| {
        format!(
            "INSERT INTO customer (id, name, credit) SELECT g, 'new', {credit} FROM generate_series({from}, {from} + 4999) g;"
        )
    };
    let (_db, mut main, mut branch) = shop(&rows(10_000, 0));
    branch.run(&rows(20_000, 1));
    branch.run("UPDATE customer SET credit = 2 WHERE id % 2 = 0");
    main.run(&rows(22_000, 7));
    for scan in SCANS {
        branch.run(scan);
        let sql = "SELECT credit, count(*) FROM customer WHERE id > 3 GROUP BY 1 ORDER BY 1";
        assert_eq!(branch.rows(sql), ["0|2500", "1|2500", "2|5000", "7|2000"], "{scan}");
    }
}

/// A scan that cannot turn around returns such a branch's rows in the pass that finds its new keys.
#[test]
fn a_large_branch_with_new_rows_is_scanned_in_every_way() {
    for changed in ["id % 2 = 0", "false"] {
        let (_db, mut main, mut branch) = shop(
            "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 20000), 0;",
        );
        branch.run("CREATE TEMP TABLE copy AS TABLE t");
        for table in ["t", "copy"] {
            branch.run(&format!(
                "UPDATE {table} SET n = 1 WHERE {changed}; DELETE FROM {table} WHERE id % 100 = 1;
                 INSERT INTO {table} SELECT generate_series(20001, 25000), 2"
            ));
        }
        main.run("INSERT INTO t SELECT generate_series(20001, 25000, 3), 7");
        let expected = branch.rows("SELECT * FROM copy ORDER BY id");
        let sorted = |mut rows: Vec<String>| {
            rows.sort_by_key(|row| row.split('|').next().unwrap().parse::<u32>().unwrap());
            rows
        };
        branch.run(SCANS[0]);
        let rows = branch.rows("TABLE t");
        assert_eq!(rows.last().unwrap().split('|').nth(1), Some("0"), "main's rows end the scan");
        assert!(sorted(rows) == expected, "{changed}");
        assert!(sorted(branch.rows("SELECT * FROM t WHERE ctid >= '(0,0)'")) == expected);

        // Each scan but the last is given up at another point, and started over.
        let counts = "SELECT (SELECT count(*) FROM (SELECT FROM t LIMIT most) s)
                      FROM unnest('{1, 300, 3000, 30000, 3000, 30000}'::int[]) most";
        assert_eq!(branch.rows(counts), ["1", "300", "3000", "24800", "3000", "24800"]);

        branch.run("BEGIN; DECLARE c SCROLL CURSOR FOR TABLE t");
        let forward = branch.rows("FETCH ALL FROM c");
        assert!(branch.rows("FETCH BACKWARD ALL FROM c").iter().eq(forward.iter().rev()));
        assert!(sorted(forward) == expected, "{changed}");
        branch.run("CLOSE c; DECLARE held NO SCROLL CURSOR WITH HOLD FOR TABLE t");
        let mut rows = branch.rows("FETCH 2000 FROM held");
        branch.run("COMMIT");
        rows.extend(branch.rows("FETCH ALL FROM held"));
        assert!(sorted(rows) == expected, "{changed}");

        assert_eq!(branch.run("UPDATE t SET n = n + 10"), 24800);
        assert_eq!(branch.value("SELECT count(*), min(n), max(n) FROM t"), "24800|10|12");
    }
}

/// Or a subquery with a LIMIT would stand for other rows each time that the plan runs it.
#[test]
fn a_scan_that_starts_over_keeps_its_order() {
    let (_db, _main, mut branch) = shop(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 5000), 0;",
    );
    branch.run(
        "UPDATE t SET n = 1 WHERE id > 4000; INSERT INTO t SELECT generate_series(5001, 9000), 2",
    );
    branch.run(SCANS[0]);
    let limits = ["9000, 9000", "100, 100, 9000, 9000", "1, 2, 3, 4, 5, 6, 7, 8, 9, 9000, 9, 9000"];
    for (limits, filter) in limits.iter().flat_map(|at| [(at, "true"), (at, "ctid >= '(0,0)'")]) {
        // A new key makes the backend forget the others.
        branch.run("BEGIN; INSERT INTO t VALUES (0, 0); DELETE FROM t WHERE id = 0");
        let passes = branch.rows(&format!(
            "SELECT (SELECT string_agg(id || ',', '') FROM (SELECT id FROM t WHERE {filter} LIMIT most) s)
             FROM unnest(ARRAY[{limits}]) most"
        ));
        let whole = passes.last().unwrap();
        assert_eq!(whole.matches(',').count(), 9000);
        assert!(passes.iter().all(|pass| whole.starts_with(pass)), "{limits} where {filter}");
        branch.run("ROLLBACK");
    }
}

#[test]
fn it_keeps_its_place_in_the_diff_when_it_is_replaced() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(&format!("{}; UPDATE customer SET credit = 0 WHERE id = 2", insert(9, 1)));
    branch.run(&format!("{}; {}", insert(5, 1), insert(4, 1)));
    branch.run("UPDATE customer SET credit = 2 WHERE id = 9; DELETE FROM customer WHERE id = 5");
    branch.run(&insert(5, 3));
    assert_eq!(
        main.rows("SELECT key->'id', kind, after->'credit' FROM ramal_diff('b')"),
        ["9|created|2", "2|updated|0", "5|created|3", "4|created|1"]
    );
}

#[test]
fn a_rebase_settles_only_the_one_that_main_has_taken() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(&format!("{}; {}", insert(4, 1), insert(5, 1)));
    main.run(&insert(4, 2));
    branch.run("SELECT ramal_rebase('b', prefer => 'main')");
    branch.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:100 4:2 5:1");
}

#[test]
fn an_upsert_waits_for_it_though_main_has_the_key_by_now() {
    let (db, mut main, mut branch) = shop("");
    let mut other = db.session();
    other.run("SELECT ramal_checkout('b')");
    branch.run(&format!("BEGIN; {}", insert(4, 1)));
    main.run(&insert(4, 20));
    let upsert =
        format!("{} ON CONFLICT (id) DO UPDATE SET credit = customer.credit + 1", insert(4, 0));
    let upsert = other.spawn_blocked(&upsert);
    branch.run("COMMIT");
    upsert.succeeds();
    assert_new_rows(&mut branch, &["4|2"]);
}

#[test]
fn serializable_scans_of_a_few_rows_do_not_conflict_with_writes_of_others() {
    let (db, _main, mut first) = shop(
        "INSERT INTO customer (id, name) SELECT g, 'old' FROM generate_series(10, 5000) g; ANALYZE customer;",
    );
    first.run(&format!("UPDATE customer SET credit = 1 WHERE id < 3; {}", insert(9000, 1)));
    let mut second = db.session();
    second.run("SELECT ramal_checkout('b')");
    for (session, id) in [(&mut first, 1), (&mut second, 2)] {
        session.run("BEGIN ISOLATION LEVEL SERIALIZABLE");
        let sum = format!("SELECT sum(credit) FROM customer WHERE id BETWEEN {id}001 AND {id}020");
        assert_eq!(session.number(&sum), 2000);
    }
    first.run("UPDATE customer SET credit = 2 WHERE id = 1");
    second.run("UPDATE customer SET credit = 2 WHERE id = 2");
    first.run("COMMIT");
    second.run("COMMIT");
}

#[test]
fn its_key_is_taken_though_the_branch_has_written_mains_row_meanwhile() {
    for write in ["UPDATE customer SET credit = 3", "DELETE FROM customer"] {
        let (db, mut main, mut branch) = shop("");
        let mut other = db.session();
        other.run("SELECT ramal_checkout('b')");
        branch.run(&format!("BEGIN; {}", insert(4, 1)));
        main.run(&insert(4, 2));
        other.run(&format!("BEGIN; {write} WHERE id = 4"));
        branch.run("COMMIT");
        other.run("COMMIT");
        assert_eq!(stale_rows(&mut main), [r#"customer|{"id": 4}|taken|written"#], "{write}");
        main.run("DELETE FROM customer WHERE id = 4");
        main.fails("RM003", "SELECT ramal_merge('b', on_stale => 'merge')");
    }
}

#[test]
fn its_first_update_adds_no_index_entry() {
    let (_db, _main, mut branch) = shop("");
    branch.run(&insert(4, 1));
    branch.run("BEGIN; UPDATE customer SET credit = 2 WHERE id = 4");
    let heap_only =
        "SELECT n_tup_hot_upd FROM pg_stat_xact_all_tables WHERE relname LIKE 'customer%twin'";
    assert_eq!(branch.number(heap_only), 1);
}

#[test]
fn it_takes_the_place_of_a_deleted_row_whose_new_key_it_has() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL); INSERT INTO t VALUES (1, 'a');
         CREATE TABLE u (LIKE t INCLUDING ALL);",
    );
    branch.run("DELETE FROM t; INSERT INTO t VALUES (2, 'a'); INSERT INTO u VALUES (3, 'b')");
    for table in ["t", "u"] {
        main.run(&format!(
            "ALTER TABLE {table} DROP CONSTRAINT {table}_pkey, ADD PRIMARY KEY (code)"
        ));
    }
    assert_eq!(stale_rows(&mut main), [""; 0]);
    main.run("INSERT INTO u VALUES (4, 'b')");
    assert_eq!(branch.rows("TABLE t UNION ALL TABLE u"), ["2|a", "3|b"]);
}
