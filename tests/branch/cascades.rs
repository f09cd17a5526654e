//! Foreign keys across a merge.

use crate::{shop, stale_rows};

#[test]
fn a_child_that_main_added_is_not_cascaded_away_unseen() {
    for (write, action) in [
        ("DELETE FROM customer WHERE id = 1", "deleted"),
        ("UPDATE customer SET id = 9 WHERE id = 1", "updated"),
    ] {
        let (_db, mut main, mut branch) = shop("");
        branch.run(write);
        main.run("INSERT INTO orders (customer_id) VALUES (1), (2)");
        assert_eq!(stale_rows(&mut main), [r#"orders|{"id": 3}|cascade|written"#]);
        main.fails("RM003", "SELECT ramal_merge('b', 'merge')");
        main.run("SELECT ramal_merge('b', 'ignore')");
        assert_eq!(
            main.rows("SELECT key, kind FROM ramal_diff('b') WHERE relation = 'orders'::regclass"),
            [1, 3].map(|id| format!(r#"{{"id": {id}}}|{action}"#))
        );
    }
}

#[test]
fn cascades_are_followed_through_the_branchs_own_and_into_partitions() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE line (id int PRIMARY KEY, order_id int REFERENCES orders ON DELETE SET NULL) PARTITION BY HASH (id);
         CREATE TABLE line_0 PARTITION OF line FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         ALTER TABLE line ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;",
    );
    branch
        .run("DELETE FROM customer WHERE id = 1; INSERT INTO customer VALUES (1, 'Ada', 'ada@x')");
    main.run("INSERT INTO line VALUES (7, 1), (8, 2)");
    assert_eq!(stale_rows(&mut main), [r#"line|{"id": 7}|cascade|written"#]);
}

#[test]
fn a_parent_deleted_on_main_leaves_no_orphan() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(
        "UPDATE customer SET credit = 0 WHERE id = 1; INSERT INTO orders (customer_id) VALUES (3)",
    );
    main.run("DELETE FROM customer WHERE id = 3");
    let detail = main.fails("RM004", "SELECT ramal_merge('b')").detail_json();
    let blamed = ["index", "type", "resource", "action"].map(|field| detail[field].to_string());
    assert_eq!(
        (blamed.join(" "), &detail["error"]["sqlstate"]),
        (r#"2 "insert" "orders" "INSERT""#.to_owned(), &"23503".into())
    );
    assert_eq!(
        main.value("SELECT count(*), (SELECT min(credit) FROM customer) FROM orders"),
        "2|100"
    );
}

#[test]
fn deferred_checks_run_where_each_transaction_ended() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE a (id int PRIMARY KEY, b int); CREATE TABLE b (id int PRIMARY KEY, a int REFERENCES a DEFERRABLE);
         ALTER TABLE a ADD FOREIGN KEY (b) REFERENCES b DEFERRABLE INITIALLY DEFERRED;
         CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS $$
         BEGIN INSERT INTO audit (what) SELECT count(*) FROM b; RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER tally AFTER INSERT ON a DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION tally();",
    );
    branch.run("BEGIN; INSERT INTO a VALUES (1, 1); INSERT INTO b VALUES (1, 1); COMMIT");
    branch.run("BEGIN; SET CONSTRAINTS b_a_fkey DEFERRED; INSERT INTO b VALUES (2, 2); INSERT INTO a VALUES (2, 2); COMMIT");
    branch.run("INSERT INTO b VALUES (3, NULL)");
    main.run("BEGIN; SELECT ramal_merge('b')");
    assert_eq!(main.rows("SELECT what FROM audit ORDER BY id"), ["1", "2"]);
    // The caller's transaction keeps its own modes.
    main.run("INSERT INTO a VALUES (9, 9); DELETE FROM a WHERE id = 9; SAVEPOINT s");
    main.fails("23503", "INSERT INTO b VALUES (9, 9)");
    main.run("ROLLBACK TO s; COMMIT");
    assert_eq!(main.rows("SELECT what FROM audit ORDER BY id"), ["1", "2", "3"]);
}

#[test]
fn one_statement_replays_as_one() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE node (id int PRIMARY KEY DEFERRABLE, n int); INSERT INTO node SELECT g, g FROM generate_series(1, 3) g;
         CREATE TABLE tree (id int PRIMARY KEY, parent int REFERENCES tree);",
    );
    branch.run("UPDATE node SET id = id + 1; INSERT INTO tree VALUES (1, 2), (2, 1)");
    branch.run("BEGIN; SET CONSTRAINTS ALL DEFERRED; UPDATE node SET id = 3 WHERE n = 1; UPDATE node SET id = 2 WHERE n = 2; COMMIT");
    branch.run("WITH o AS (INSERT INTO orders (customer_id) VALUES (7)) INSERT INTO customer (id, name) VALUES (7, 'x')");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.rows("SELECT * FROM node ORDER BY n"), ["3|1", "2|2", "4|3"]);
    assert_eq!(main.value("SELECT count(*), (SELECT count(*) FROM orders) FROM tree"), "2|3");
}

#[test]
fn a_row_that_main_moved_under_a_deleted_parent_is_not_cascaded_away() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE orders SET total = 0 WHERE id = 1; DELETE FROM customer WHERE id = 3");
    main.run("UPDATE orders SET customer_id = 3 WHERE id = 1");
    assert_eq!(
        main.fails("RM003", "SELECT ramal_merge('b', 'merge')").detail_json()["rows"][0]["reason"],
        "cascade"
    );
}

#[test]
fn a_check_at_the_end_of_a_statement_blames_the_row_that_failed() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("INSERT INTO orders (customer_id) VALUES (1), (3), (2)");
    main.run("DELETE FROM customer WHERE id = 3");
    let detail = main.fails("RM004", "SELECT ramal_merge('b')").detail_json();
    assert_eq!(detail["index"], 2);
    assert!(detail["error"]["detail"].as_str().unwrap().contains("(customer_id)=(3)"));
}

#[test]
fn the_callers_constraint_modes_do_not_reach_the_replay() {
    let (_db, mut main, mut branch) =
        shop("ALTER TABLE orders ALTER CONSTRAINT orders_customer_id_fkey INITIALLY DEFERRED;");
    branch.run(
        "INSERT INTO orders (customer_id) VALUES (9); INSERT INTO customer VALUES (9, 'late')",
    );
    main.run("BEGIN; SET CONSTRAINTS ALL IMMEDIATE; SELECT ramal_merge('b'); COMMIT");
    assert_eq!(main.value("SELECT count(*) FROM orders"), "3");
}

#[test]
fn equal_rows_under_a_deferred_key_are_each_written() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE d (id int PRIMARY KEY INITIALLY DEFERRED, v int); INSERT INTO d VALUES (2, 0);",
    );
    branch.run("INSERT INTO d VALUES (2, 0); UPDATE d SET v = 1; DELETE FROM d WHERE ctid = (SELECT min(ctid) FROM d)");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value("TABLE d"), "2|1");
}
