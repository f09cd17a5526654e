use crate::support::Session;
use crate::{CREDITS, shop, status, trigger};

fn everything(session: &mut Session) -> Vec<String> {
    session.rows("SELECT c::text FROM customer c UNION ALL SELECT o::text FROM orders o ORDER BY 1")
}

#[test]
fn a_revert_brings_back_what_the_merge_and_its_cascades_changed() {
    let (_db, mut main, mut branch) = shop("");
    let before = everything(&mut main);
    branch.run(
        "DELETE FROM customer WHERE id = 1; UPDATE customer SET id = 20, credit = 0 WHERE id = 2; UPDATE customer SET email = 'ada@x' WHERE id = 3;
         INSERT INTO customer (name) VALUES ('new'); INSERT INTO orders (customer_id) VALUES (4)",
    );
    main.fails("RM002", "SELECT ramal_revert('b')");
    main.run("SELECT ramal_merge('b')");
    let merged = everything(&mut main);
    assert_eq!(main.value("SELECT ramal_revert('b', 'undo'), ramal_current()"), "undo|main");
    assert_eq!((status(&mut main, "undo"), everything(&mut main)), ("open".into(), merged.clone()));
    main.run("SELECT ramal_merge('undo')");
    assert_eq!(everything(&mut main), before);
    main.run("SELECT ramal_merge(ramal_revert('undo'))");
    assert_eq!(everything(&mut main), merged);
}

#[test]
fn only_the_columns_that_landed_are_undone() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET name = name, credit = 1 WHERE id = 1; SELECT ramal_merge('b')");
    main.run(
        "UPDATE customer SET name = 'Ida' WHERE id = 1; SELECT ramal_merge(ramal_revert('b'))",
    );
    assert_eq!(main.value("SELECT name, credit FROM customer WHERE id = 1"), "Ida|100");
}

#[test]
fn what_main_has_changed_since_makes_the_revert_stale() {
    for (since, reason) in [
        ("UPDATE customer SET credit = 2 WHERE id = 1", "changed"),
        ("UPDATE customer SET name = 'x' WHERE id = 4", "changed"),
        ("DELETE FROM customer WHERE id = 1", "deleted"),
        ("INSERT INTO customer VALUES (3, 'again')", "taken"),
    ] {
        let (_db, mut main, mut branch) = shop("");
        branch.run("UPDATE customer SET credit = 1 WHERE id = 1; DELETE FROM customer WHERE id = 3; INSERT INTO customer (name) VALUES ('new'); SELECT ramal_merge('b')");
        main.run(&format!("{since}; SELECT ramal_revert('b', 'undo')"));
        assert_eq!(
            main.fails("RM003", "SELECT ramal_merge('undo')").detail_json()["rows"][0]["reason"],
            reason,
            "{since}"
        );
    }
}

#[test]
fn triggers_undo_their_own_effects_once_and_an_audit_trail_stays() {
    let body = "UPDATE customer SET credit = credit - coalesce(NEW.total, -OLD.total) WHERE id = 1; INSERT INTO audit (what) VALUES (TG_OP); RETURN NULL;";
    let (_db, mut main, mut branch) =
        shop(&trigger("charge", "AFTER INSERT OR DELETE", "orders", body));
    branch.run("INSERT INTO orders (customer_id, total) VALUES (1, 10); SELECT ramal_merge('b')");
    main.run("INSERT INTO orders (customer_id, total) VALUES (1, 5); SELECT ramal_merge(ramal_revert('b'))");
    assert_eq!(
        main.value(&format!("SELECT ({CREDITS}), string_agg(what, ' ' ORDER BY id) FROM audit")),
        "1:95 2:100 3:100|INSERT INSERT DELETE"
    );
}

#[test]
fn a_trigger_that_would_not_restore_the_value_fails_the_merge() {
    let (_db, mut main, mut branch) = shop(&format!(
        "ALTER TABLE customer ADD touched timestamptz; {}",
        trigger(
            "hash",
            "BEFORE UPDATE",
            "customer",
            "NEW.touched := now(); IF NEW.name <> OLD.name THEN NEW.name := md5(NEW.name); END IF; RETURN NEW;"
        )
    ));
    branch.run("UPDATE customer SET credit = 1; SELECT ramal_merge('b')");
    main.run("SELECT ramal_merge(ramal_revert('b'))");
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:100");
    branch.run("SELECT ramal_begin('b'); UPDATE customer SET name = 'secret' WHERE id = 1; SELECT ramal_merge('b')");
    assert!(
        main.fails("RM004", "SELECT ramal_merge(ramal_revert('b'))")
            .message
            .contains("column name")
    );
}

#[test]
fn a_revert_does_not_cascade_to_rows_that_came_later() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("INSERT INTO customer (name) VALUES ('new'); SELECT ramal_merge('b')");
    main.run("INSERT INTO orders (customer_id) VALUES (4)");
    assert_eq!(
        main.fails("RM003", "SELECT ramal_merge(ramal_revert('b'))").detail_json()["rows"][0]["reason"],
        "cascade"
    );
}

#[test]
fn a_total_that_triggers_keep_comes_back_right_or_is_stale() {
    let body = "UPDATE customer SET credit = credit - coalesce(NEW.total, -OLD.total) WHERE id = coalesce(NEW.customer_id, OLD.customer_id); RETURN NULL;";
    let (_db, mut main, mut branch) =
        shop(&trigger("charge", "AFTER INSERT OR DELETE", "orders", body));
    let before = everything(&mut main);
    branch.run("UPDATE customer SET name = 'x' WHERE id = 1; INSERT INTO orders (customer_id, total) VALUES (1, 5); DELETE FROM customer WHERE id = 2");
    main.run("SELECT ramal_merge('b'); SELECT ramal_merge(ramal_revert('b'))");
    assert_eq!(everything(&mut main), before);

    let (_db, mut main, mut branch) = shop(&trigger("charge", "AFTER INSERT", "orders", body));
    branch.run("INSERT INTO orders (customer_id, total) VALUES (1, 5); SELECT ramal_merge('b')");
    main.run("UPDATE customer SET credit = credit + 1");
    main.fails("RM003", "SELECT ramal_merge(ramal_revert('b'))");
}

#[test]
fn a_unique_value_goes_back_to_its_row() {
    let (_db, mut main, mut branch) = shop("");
    let before = everything(&mut main);
    branch.run("UPDATE customer SET email = NULL WHERE id = 1; DELETE FROM customer WHERE id = 3; UPDATE customer SET email = 'cy@x' WHERE id = 1");
    main.run("SELECT ramal_merge('b'); SELECT ramal_merge(ramal_revert('b'))");
    assert_eq!(everything(&mut main), before);
}

#[test]
fn an_old_snapshot_neither_reverts_nor_rebases() {
    let (db, mut main, mut branch) = shop("");
    let mut other = db.session();
    other.run("SELECT ramal_begin('c'); UPDATE customer SET name = 'x'");
    for (meanwhile, call) in [
        ("UPDATE customer SET credit = 1; SELECT ramal_merge('b')", "revert('b')"),
        ("UPDATE customer SET credit = 2", "rebase('c')"),
    ] {
        main.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
        branch.run(meanwhile);
        main.fails("40001", &format!("SELECT ramal_{call}"));
        main.run("ROLLBACK");
    }
}
