//! The merge's check, and the ways to let stale rows through.

use crate::{CREDITS, shop, stale_rows, status, trigger};

#[test]
fn a_changed_row_stops_the_merge_and_nothing_is_written() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1 WHERE id < 3");
    main.run("UPDATE customer SET name = 'Bea' WHERE id = 2");
    let error = branch.fails("RM003", "SELECT ramal_merge('b')");
    assert!(error.message.starts_with("stale: ") && error.hint.contains("ramal_rebase"));
    let row = serde_json::json!({"relation": "customer", "key": {"id": 2}, "reason": "changed", "touched": "written", "columns": ["name"]});
    assert_eq!(error.detail_json(), serde_json::json!({"count": 1, "rows": [row]}));
    assert_eq!(
        (status(&mut main, "b"), main.value(CREDITS)),
        ("open".into(), "1:100 2:100 3:100".into())
    );
    assert_eq!(branch.value(CREDITS), "1:1 2:1 3:100");
}

#[test]
fn values_are_compared_not_versions() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SELECT * FROM orders; UPDATE customer SET credit = 1");
    main.run("UPDATE customer SET credit = credit + 1; UPDATE customer SET credit = credit - 1; UPDATE orders SET total = total");
    main.run("VACUUM FULL FREEZE");
    assert_eq!(main.value("SELECT status, replayed FROM ramal_merge('b')"), "merged|3");
}

#[test]
fn deleted_rows_and_every_taken_value_are_reported() {
    let (_db, mut main, mut branch) =
        shop("CREATE UNIQUE INDEX ON customer (lower(name)) WHERE credit > 0;");
    branch.run(
        "UPDATE orders SET total = 0 WHERE id = 1; UPDATE customer SET email = 'new@x' WHERE id = 3;
         INSERT INTO customer VALUES (10, 'key', NULL), (11, 'mail', 'taken@x'), (12, 'Same', NULL), (13, 'free', NULL)",
    );
    main.run("DELETE FROM orders WHERE id = 1; INSERT INTO customer VALUES (10, 'a', 'new@x'), (21, 'b', 'taken@x'), (22, 'SAME', NULL); INSERT INTO customer VALUES (23, 'FREE', NULL, 0)");
    let taken = |id| format!(r#"customer|{{"id": {id}}}|taken|written"#);
    assert_eq!(
        stale_rows(&mut main),
        [
            taken(3),
            taken(10),
            taken(11),
            taken(12),
            r#"orders|{"id": 1}|deleted|written"#.to_owned()
        ]
    );
    assert_eq!(branch.value("SELECT name FROM customer WHERE id = 10"), "key");
    assert_eq!(main.fails("RM003", "SELECT ramal_merge('b')").detail_json()["count"], 5);
}

#[test]
fn a_unique_value_that_the_branch_moved_is_not_taken() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET email = NULL WHERE id = 1; UPDATE customer SET email = 'ada@x' WHERE id = 2");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value("SELECT id FROM customer WHERE email = 'ada@x'"), "2");
}

#[test]
fn the_error_lists_a_hundred_rows_and_the_result_a_thousand() {
    let (_db, mut main, mut branch) =
        shop("INSERT INTO customer (name) SELECT g FROM generate_series(1, 1500) g;");
    branch.run("UPDATE customer SET credit = 1");
    main.run("UPDATE customer SET name = 'x' WHERE id <= 300");
    let detail = main.fails("RM003", "SELECT ramal_merge('b')").detail_json();
    assert_eq!((&detail["count"], detail["rows"].as_array().unwrap().len()), (&300.into(), 100));
    let merged = "SELECT changed, jsonb_array_length(records), jsonb_array_length(stale), records->0->'after'->>'name' FROM ramal_merge('b', 'ignore')";
    assert_eq!(main.value(merged), "1503|1000|300|x");
}

#[test]
fn ignoring_replays_only_the_assigned_columns_and_never_skips_a_missing_row() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(
        "UPDATE customer SET credit = 1 WHERE id = 1; UPDATE customer SET credit = 3 WHERE id = 3",
    );
    main.run("UPDATE customer SET name = 'Ida', credit = 50 WHERE id = 1; DELETE FROM customer WHERE id = 3");
    assert_eq!(
        main.fails("RM004", "SELECT ramal_merge('b', on_stale => 'ignore')").detail_json()["index"],
        2
    );
    main.run("INSERT INTO customer VALUES (3, 'Cy', 'cy@x')");
    assert_eq!(
        main.value("SELECT stale->0->'key' FROM ramal_merge('b', on_stale => 'IGNORE')"),
        r#"{"id": 1}"#
    );
    assert_eq!(main.value("SELECT name, credit FROM customer WHERE id = 1"), "Ida|1");
    assert_eq!(
        main.value("SELECT before->'credit', after->>'name' FROM ramal_diff('b') LIMIT 1"),
        "50|Ida"
    );
}

#[test]
fn a_handler_decides_as_the_caller() {
    let (db, mut main, _) = shop(
        "CREATE FUNCTION only_reads(rows jsonb) RETURNS boolean LANGUAGE sql AS $$
            INSERT INTO audit (what) VALUES (current_user); SELECT NOT rows @> '[{\"touched\": \"written\"}]' $$;",
    );
    let role = db.role("merger");
    let mut session = db.session_as(&role);
    session.run("SELECT ramal_begin('c'); SELECT * FROM customer WHERE id = 2; UPDATE customer SET credit = 1 WHERE id = 1");
    session.fails("22023", "SELECT ramal_merge('c', stale_handler => 'pg_catalog.now')");
    main.run("UPDATE customer SET credit = 5 WHERE id < 3");
    session.fails("RM003", "SELECT ramal_merge('c', 'ignore', 'only_reads')");
    main.run("UPDATE customer SET credit = 100 WHERE id = 1");
    assert_eq!(
        session.value(
            "SELECT jsonb_array_length(stale) FROM ramal_merge('c', stale_handler => 'only_reads')"
        ),
        "1"
    );
    assert_eq!(
        main.value(&format!("SELECT ({CREDITS}), what FROM audit")),
        format!("1:1 2:5 3:100|{role}")
    );
}

#[test]
fn merging_combines_different_columns_even_when_all_were_assigned() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SELECT * FROM customer");
    main.run("UPDATE customer SET name = name || '!'");
    branch.run("UPDATE customer SET name = 'Ada', email = 'ada@x', credit = 1 WHERE id = 1; UPDATE customer SET credit = 2 WHERE id = 2");
    main.run("UPDATE customer SET email = 'ada@y' WHERE id = 1");
    assert_eq!(main.value("SELECT jsonb_array_length(stale) FROM ramal_merge('b', 'merge')"), "3");
    assert_eq!(
        main.rows("SELECT * FROM customer WHERE id < 3 ORDER BY id"),
        ["1|Ada!|ada@y|1", "2|Bo!|bo@x|2"]
    );
}

#[test]
fn merging_refuses_a_column_that_both_changed_even_to_the_same_value() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = credit - 1 WHERE id = 1; SELECT credit FROM customer WHERE id = 2");
    main.run("UPDATE customer SET credit = credit - 1, name = 'x' WHERE id < 3");
    branch.run("UPDATE customer SET credit = 99 WHERE id = 2; DELETE FROM orders WHERE id = 1");
    main.run("UPDATE orders SET total = 0");
    let error = main.fails("RM003", "SELECT ramal_merge('b', 'merge')");
    assert!(error.message.ends_with("in credit, total"), "{}", error.message);
    assert_eq!(error.detail_json()["count"], 3);
}

#[test]
fn merging_lets_rows_pass_that_only_triggers_wrote() {
    let (_db, mut main, mut branch) = shop(&trigger(
        "charge",
        "AFTER INSERT",
        "orders",
        "UPDATE customer SET credit = credit - NEW.total WHERE id = NEW.customer_id; RETURN NULL;",
    ));
    branch.run("INSERT INTO orders (customer_id, total) VALUES (1, 10)");
    main.run("INSERT INTO orders (customer_id, total) VALUES (1, 5)");
    main.fails("RM003", "SELECT ramal_merge('b')");
    main.run("SELECT ramal_merge('b', 'merge')");
    assert_eq!(main.value(CREDITS), "1:85 2:100 3:100");
}

#[test]
fn two_valid_edits_do_not_merge_into_a_violation() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE span (id int PRIMARY KEY, low int, high int, CHECK (low < high)); INSERT INTO span VALUES (1, 0, 10);",
    );
    branch.run("UPDATE span SET low = 8");
    main.run("UPDATE span SET high = 5");
    assert_eq!(
        main.fails("RM004", "SELECT ramal_merge('b', 'merge')").detail_json()["error"]["sqlstate"],
        "23514"
    );
    assert_eq!(main.value("SELECT * FROM span"), "1|0|5");
}

#[test]
fn bad_options_are_named() {
    let (_db, mut main, _branch) = shop("");
    for options in ["mode => 'squash'", "on_stale => 'force'", "on_stale => NULL", "actor => 0"] {
        main.fails("22023", &format!("SELECT ramal_merge('b', {options})"));
    }
    main.fails("22023", "SELECT ramal_merge('main')");
    assert_eq!(main.value("SELECT status, replayed, records FROM ramal_merge('b')"), "merged|0|[]");
}

#[test]
fn merging_never_writes_over_mains_change_through_a_write_of_the_whole_row() {
    for write in [
        "DELETE FROM customer WHERE id = 3; INSERT INTO customer VALUES (3, 'Cyd', 'cy@x', 100)",
        "UPDATE customer SET id = 30 WHERE id = 3; UPDATE customer SET id = 3, name = 'Cyd', credit = 100 WHERE id = 30",
        "UPDATE facade SET name = 'Cyd' WHERE id = 3",
    ] {
        let redirect = trigger(
            "redirect",
            "INSTEAD OF UPDATE",
            "facade",
            "UPDATE customer SET name = NEW.name, credit = NEW.credit WHERE id = OLD.id; RETURN NEW;",
        );
        let (_db, mut main, mut branch) =
            shop(&format!("CREATE VIEW facade AS TABLE customer; {redirect}"));
        branch.run(write);
        main.run("UPDATE customer SET credit = 7 WHERE id = 3");
        main.fails("RM003", "SELECT ramal_merge('b', 'merge')");
        main.fails("RM003", "SELECT ramal_rebase('b')");
        main.run("SELECT ramal_rebase('b', 'main'); SELECT ramal_merge('b')");
        assert_eq!(main.value("SELECT name, credit FROM customer WHERE id > 2"), "Cy|7", "{write}");
    }
}

#[test]
fn a_value_that_jsonb_cannot_hold_does_not_stop_a_merge() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (n int, m mood[]); CREATE TABLE odd (id int PRIMARY KEY, j json, p pair[]);",
    );
    branch.run(r#"INSERT INTO odd VALUES (1, '"\u0000"', ARRAY[(1, '{{ok},{NULL}}')::pair])"#);
    assert_eq!(
        main.value("SELECT records->0->'after' FROM ramal_merge('b')"),
        r#"{"j": "\"\\u0000\"", "p": [{"m": [["ok"], [null]], "n": 1}], "id": 1}"#
    );
}

#[test]
fn the_keys_of_stale_rows_stay_out_of_the_servers_log() {
    let (db, mut main, mut branch) = shop(
        "CREATE TABLE card (number text PRIMARY KEY); INSERT INTO card VALUES (md5('stale key'));",
    );
    let key = branch.value("TABLE card");
    main.run("DELETE FROM card");
    assert!(main.fails("RM003", "SELECT ramal_merge('b')").detail.contains(&key));
    assert!(db.server.log().contains("keys went to the client") && !db.server.log().contains(&key));
}
