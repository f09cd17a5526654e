//! The limits on sizes and counts. Those on names, columns and reads are tested with their subjects.

use crate::support::{Cluster, output};
use crate::{CREDITS, shop, status};

#[test]
fn a_reason_past_the_limit_is_refused() {
    let (db, mut main, _branch) = shop("");
    let reviewer = db.role("reviewer");
    main.run(&format!("GRANT EXECUTE ON FUNCTION ramal_approve TO {reviewer}"));
    let call = |function, bytes| format!("SELECT {function}('b', repeat('x', {bytes}))");
    main.fails("54000", &call("ramal_propose", (1 << 20) + 1));
    main.run(&call("ramal_propose", 1 << 20));
    for decide in ["ramal_approve", "ramal_reject"] {
        db.session_as(&reviewer).fails("54000", &call(decide, (1 << 20) + 1));
    }
    assert_eq!(status(&mut main, "b"), "proposed");
}

#[test]
fn a_btree_entry_has_eight_bytes_less_than_on_main() {
    let (_db, mut main, mut branch) = shop("CREATE TABLE blob (key bytea PRIMARY KEY);");
    // Hashes, as Postgres would compress anything else.
    let insert = |bytes| {
        format!(
            "INSERT INTO blob SELECT substr(string_agg(sha256(int4send(g)), ''), 1, {bytes})
             FROM generate_series(1, 100) g"
        )
    };
    main.run(&insert(2692));
    main.fails("54000", &insert(2693));
    branch.run(&insert(2684));
    branch.fails("54000", &insert(2685));
}

#[test]
fn records_are_cut_short_by_size() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("INSERT INTO audit (what) SELECT repeat('x', 6 << 20) FROM generate_series(1, 3)");
    assert_eq!(
        main.value("SELECT changed, jsonb_array_length(records) FROM ramal_merge('b')"),
        "3|2"
    );
    assert_eq!(main.number("SELECT count(*) FROM ramal_diff('b')"), 3);
}

#[test]
fn a_transaction_that_runs_out_of_numbers_for_its_writes_is_refused() {
    let (_db, mut main, mut branch) = shop("");
    let insert = "INSERT INTO audit (what) SELECT g FROM generate_series(1, 80) g;";
    // Numbers now go up by 2^24, which leaves 127. The statement takes one, and so does each new row.
    branch.run("SET ramal.faults = 'costly_writes'");
    branch.run(insert);
    assert!(branch.fails("54000", &insert.repeat(2)).message.starts_with("too_many_writes"));
    branch.run(insert);
    assert_eq!(main.number("SELECT changed FROM ramal_merge('b')"), 160);
}

#[test]
fn a_key_that_only_mains_index_can_hold_is_refused_and_leaves_nothing() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE t (id text PRIMARY KEY, n int);
         INSERT INTO t SELECT left(string_agg(encode(sha512(g::text::bytea), 'base64'), ''), n), n
         FROM generate_series(1, 40) g, generate_series(2684, 2685) n GROUP BY n;",
    );
    assert_eq!(branch.run("UPDATE t SET n = 0 WHERE n = 2684"), 1);
    assert!(
        branch.fails("54000", "DELETE FROM t WHERE n = 2685").message.starts_with("key_too_long")
    );
    main.run("REINDEX SCHEMA ramal_store");
}

#[test]
fn a_table_of_more_than_8_tb_is_refused() {
    const SEGMENTS: u32 = 8192;
    let cluster = Cluster::new(&["autovacuum = off", "enable_seqscan = off", "jit = off"]);
    let db = cluster.database();
    let mut main = db.session();
    main.run("CREATE TABLE vast (id int PRIMARY KEY, v int); INSERT INTO vast VALUES (1, 0)");
    let mut branch = db.session();
    branch.run(
        "SELECT ramal_begin('b'); SET plan_cache_mode = force_generic_plan; SET enable_indexscan = off;
         PREPARE planned_while_small (int) AS UPDATE vast SET v = 1 WHERE id = $1;
         EXECUTE planned_while_small (1); EXECUTE planned_while_small (1); RESET enable_indexscan",
    );
    let file = cluster.data_directory().join(main.value("SELECT pg_relation_filepath('vast')"));
    // Sparse files read as empty pages, and a new session inserts into the last page.
    let segment = |number| file.with_extension(format!("{number}"));
    output(
        cluster.as_owner("truncate").arg("--size=1G").arg(&file).args((1..SEGMENTS).map(segment)),
    );
    output(cluster.as_owner("truncate").arg("--size=8K").arg(segment(SEGMENTS)));
    assert_eq!(
        db.session().value("INSERT INTO vast VALUES (2, 0) RETURNING ctid"),
        "(1073741824,1)"
    );

    for sql in [
        "EXECUTE planned_while_small (2)",
        "UPDATE vast SET v = 1 WHERE id = 2",
        "SET LOCAL enable_indexscan = off; UPDATE vast SET v = 1 WHERE id = 2",
        "DELETE FROM vast WHERE ctid > '(1073741824,0)'",
        "SET LOCAL statement_timeout = '10s'; SELECT sum(v) FROM vast",
    ] {
        assert!(branch.fails("54000", sql).message.starts_with("table_too_large"), "{sql}");
    }
}

#[test]
#[ignore = "part of make soak"]
fn a_merge_lets_no_more_than_a_million_stale_rows_through() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE many (id int PRIMARY KEY); INSERT INTO many SELECT generate_series(0, 1000000);",
    );
    branch.run("SET ramal.max_tracked_reads = 2000000");
    branch.run("TABLE many; UPDATE customer SET credit = 0 WHERE id = 1");
    main.run("TRUNCATE many");
    let error = main.fails("54000", "SELECT ramal_merge('b', 'ignore')");
    assert!(error.message.starts_with("too_many_stale_rows"), "{error}");
    assert_eq!([main.value(CREDITS), status(&mut main, "b")], ["1:100 2:100 3:100", "open"]);
}
