//! Which rows count as read.

use crate::{shop, stale_rows, trigger};

#[test]
fn the_rows_behind_a_result_count_and_those_behind_an_aggregate_do_not() {
    let (_db, mut main, mut branch) = shop(&format!(
        "CREATE VIEW names WITH (security_barrier) AS SELECT id, name FROM customer ORDER BY email;
         CREATE FUNCTION everyone() RETURNS SETOF customer STABLE LANGUAGE sql AS 'TABLE customer';
         CREATE FUNCTION name_of(int) RETURNS text LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT name FROM customer WHERE id = $1); END'; {}",
        trigger("look", "BEFORE INSERT", "audit", "PERFORM * FROM customer WHERE id = 3; RETURN NEW;")
    ));
    for (sql, expected) in [
        ("SELECT name FROM customer WHERE id = 2", "c2"),
        ("SELECT id FROM customer ORDER BY name DESC LIMIT 1 OFFSET 1", "c2"),
        ("SELECT name FROM names WHERE id < 3", "c1 c2"),
        ("SELECT n FROM names n WHERE id = 1", "c1"),
        ("SELECT row_to_json(s) FROM (SELECT name FROM customer WHERE id = 1) s", "c1"),
        (
            "SELECT total FROM customer c LEFT JOIN orders o ON customer_id = c.id WHERE c.id > 1",
            "c2 c3 o2",
        ),
        (
            "SELECT name FROM orders o FULL JOIN names c ON customer_id = c.id WHERE c.id = 1",
            "c1 o1",
        ),
        (
            "WITH rich AS MATERIALIZED (SELECT * FROM customer) SELECT name FROM rich WHERE id = 3",
            "c3",
        ),
        (
            "SELECT (SELECT name FROM customer WHERE id = customer_id) FROM orders WHERE id = 1",
            "c1 o1",
        ),
        ("SELECT DISTINCT c.* FROM customer c JOIN orders ON true WHERE c.id = 1", "c1"),
        ("SELECT name_of(2)", "c2"),
        ("SELECT s FROM everyone() s WHERE id = 2", "c2"),
        (
            "WITH c AS (SELECT * FROM customer WHERE id = 3) SELECT * FROM c x JOIN c y USING (id)",
            "c3",
        ),
        ("COPY orders TO '/dev/null'", "o1 o2"),
        ("INSERT INTO audit (what) VALUES ((SELECT name FROM customer WHERE id = 1)), ('x')", "c1"),
        ("COPY (SELECT name FROM customer WHERE id = 1) TO '/dev/null'", "c1"),
        ("INSERT INTO audit (what) SELECT name FROM customer WHERE id = 1", "c1"),
        (
            "WITH gone AS (INSERT INTO audit (what) SELECT name FROM customer WHERE id = 2 RETURNING id) SELECT count(*) FROM gone",
            "c2",
        ),
        ("UPDATE orders SET total = credit FROM customer c WHERE c.id = 3 AND orders.id = 1", "c3"),
        (
            "MERGE INTO audit USING customer c ON false WHEN NOT MATCHED THEN INSERT (what) VALUES (c.name)",
            "c1 c2 c3",
        ),
        ("BEGIN READ ONLY; SELECT * FROM orders WHERE id = 2; COMMIT", "o2"),
        ("BEGIN; DECLARE c CURSOR FOR SELECT * FROM customer ORDER BY id; FETCH c; COMMIT", "c1"),
        ("BEGIN; SELECT * FROM customer; ROLLBACK", ""),
        ("SELECT sum(credit) FROM customer", ""),
        ("SELECT DISTINCT credit FROM customer", ""),
        ("SELECT id FROM customer UNION SELECT id FROM orders", ""),
        ("INSERT INTO orders (customer_id) VALUES (3)", ""),
    ] {
        branch.run("SELECT ramal_discard('b'); SELECT ramal_begin('b')");
        branch.run(sql);
        main.run("UPDATE customer SET credit = credit + 1; UPDATE orders SET total = total + 1");
        let read = "SELECT coalesce(string_agg(left(relation::text, 1) || (key->>'id'), ' ' ORDER BY relation::text, key), '') FROM ramal_stale('b') WHERE touched = 'read'";
        assert_eq!(main.value(read), expected, "{sql}");
    }
}

#[test]
fn tracking_does_not_show_in_results() {
    let (_db, mut main, mut branch) =
        shop("CREATE VIEW names AS SELECT id, name FROM customer LIMIT 2;");
    for sql in [
        "SELECT n, row_to_json(n), n.* FROM names n",
        "SELECT s, s IS NULL FROM orders LEFT JOIN (SELECT name FROM customer WHERE id = 1) s ON total = 10 ORDER BY id",
        "WITH c AS (SELECT name FROM customer) SELECT c, to_jsonb(c) FROM c",
        "SELECT j FROM (names JOIN orders USING (id)) j",
        "SELECT ARRAY(SELECT name FROM customer ORDER BY id)",
    ] {
        assert_eq!(branch.rows(sql), main.rows(sql), "{sql}");
    }
}

#[test]
fn a_plan_made_on_main_tracks_reads_in_a_branch() {
    let (_db, mut session, mut other) = shop("");
    session.run("PREPARE one AS SELECT name FROM customer WHERE id = 1; EXECUTE one");
    session.run("SELECT ramal_checkout('b'); EXECUTE one");
    other.run("SELECT ramal_checkout('main'); UPDATE customer SET credit = 0");
    assert_eq!(stale_rows(&mut other), [r#"customer|{"id": 1}|changed|read"#]);
}

#[test]
fn reads_can_be_left_untracked_and_have_a_limit() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SET ramal.max_tracked_reads = 2; SELECT * FROM customer WHERE id < 3");
    branch.run("SELECT * FROM customer WHERE id < 3");
    assert!(branch.fails("54000", "SELECT * FROM customer").hint.contains("track_reads"));
    branch.run("SELECT ramal_discard('b'); SELECT ramal_begin('b', track_reads => false); SELECT * FROM customer");
    main.run("UPDATE customer SET credit = 0");
    assert_eq!(stale_rows(&mut main), [""; 0]);
}

#[test]
fn reading_a_proposal_records_nothing() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SELECT ramal_propose('b'); SELECT ramal_checkout('b')");
    assert_eq!(branch.rows("SELECT * FROM customer").len(), 3);
    branch.fails("RM002", "UPDATE customer SET credit = 1");
    branch.fails("RM002", "SELECT FROM customer FOR UPDATE");
    main.run("UPDATE customer SET credit = 0");
    assert_eq!(stale_rows(&mut main), [""; 0]);
}

#[test]
fn a_plan_follows_the_function_that_was_inlined_into_it() {
    let function = |id| {
        format!(
            "CREATE OR REPLACE FUNCTION one() RETURNS SETOF customer STABLE LANGUAGE sql AS 'SELECT * FROM customer WHERE id = {id}';"
        )
    };
    let (_db, mut main, mut branch) = shop(&function(1));
    assert_eq!(branch.value("PREPARE p AS SELECT name FROM one(); EXECUTE p"), "Ada");
    main.run(&function(2));
    assert_eq!(branch.value("EXECUTE p"), "Bo");
}

#[test]
fn a_query_too_wide_to_track_is_refused() {
    let (_db, _main, mut branch) = shop("");
    let query = |width| format!("SELECT {} FROM customer", vec!["id"; width].join(", "));
    assert_eq!(branch.rows(&query(1548)).len(), 3);
    assert!(branch.fails("54000", &query(1549)).hint.contains("track_reads"));
}
