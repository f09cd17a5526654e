//! Triggers act once: in the branch for the branch, and in the replay for main.

use crate::{CREDITS, shop, trigger};

const AUDIT: &str = "SELECT string_agg(what, ' ' ORDER BY id) FROM audit";

fn auditing(when: &str) -> String {
    trigger(
        "note",
        when,
        "customer",
        "INSERT INTO audit (what) VALUES (TG_OP); RETURN coalesce(NEW, OLD);",
    )
}

#[test]
fn nested_writes_are_logged_and_happen_once() {
    let (_db, mut main, mut branch) = shop(&auditing("AFTER UPDATE OR DELETE"));
    branch.run("UPDATE customer SET credit = 1 WHERE id = 3; DELETE FROM customer WHERE id = 1");
    let log = main.rows("SELECT index, type, resource, nested FROM ramal_log('b')");
    assert_eq!(
        log,
        [
            "1|update|customer|f",
            "2|insert|audit|t",
            "3|delete|customer|f",
            "4|delete|orders|t",
            "5|insert|audit|t"
        ]
    );
    assert_eq!(main.value("SELECT replayed, changed FROM ramal_merge('b')"), "2|5");
    assert_eq!(main.value(AUDIT), "UPDATE DELETE");
    assert_eq!(
        main.rows("SELECT key->'id' FROM ramal_diff('b') WHERE kind = 'created'"),
        main.rows("SELECT id FROM audit ORDER BY id")
    );
}

#[test]
fn a_before_trigger_gets_the_input_again_and_the_row_keeps_its_key() {
    let body = "NEW.name := '#' || NEW.name; IF TG_OP = 'INSERT' THEN NEW.id := nextval('customer_id_seq') + 100; END IF; RETURN NEW;";
    let (_db, mut main, mut branch) =
        shop(&trigger("hash", "BEFORE INSERT OR UPDATE OF name", "customer", body));
    let id = branch.value("INSERT INTO customer (name) VALUES ('pw') RETURNING id");
    branch.run(&format!("INSERT INTO orders (customer_id) VALUES ({id}); UPDATE customer SET name = 'new' WHERE id = 1"));
    assert_eq!(
        main.value("SELECT key, input->>'name' FROM ramal_log('b') LIMIT 1"),
        format!(r#"{{"id": {id}}}|pw"#)
    );
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.rows("SELECT c.id, name, o.id FROM customer c JOIN orders o ON customer_id = c.id WHERE name LIKE '#%' ORDER BY 1"), ["1|#new|1".to_owned(), format!("{id}|#pw|3")]);
}

#[test]
fn a_redirected_row_is_neither_lost_nor_doubled() {
    let (_db, mut main, mut branch) = shop(&format!(
        "CREATE VIEW wallet AS SELECT id, credit * 100 AS cents FROM customer; {} {}",
        trigger(
            "pay",
            "INSTEAD OF UPDATE",
            "wallet",
            "UPDATE customer SET credit = credit + (NEW.cents - OLD.cents) / 100 WHERE id = OLD.id; RETURN NEW;"
        ),
        trigger(
            "soft",
            "BEFORE DELETE OR INSERT",
            "orders",
            "INSERT INTO audit (what) VALUES (TG_OP); RETURN NULL;"
        )
    ));
    branch.run("UPDATE wallet SET cents = cents + 500 WHERE id < 3; DELETE FROM orders WHERE id = 1; INSERT INTO orders DEFAULT VALUES");
    assert_eq!(
        main.rows("SELECT resource FROM ramal_log('b') WHERE NOT nested"),
        ["wallet", "wallet", "orders", "orders"]
    );
    main.run("SELECT ramal_merge('b')");
    assert_eq!(
        main.value(&format!("SELECT ({CREDITS}), ({AUDIT}), count(*) FROM orders")),
        "1:105 2:105 3:100|DELETE INSERT|2"
    );
}

#[test]
fn statement_triggers_fire_as_they_did() {
    let (_db, mut main, mut branch) = shop(
        "CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql AS $$
         BEGIN INSERT INTO audit (what) SELECT TG_OP || count(*) FROM fresh; RETURN NULL; END $$;
         CREATE TRIGGER u AFTER UPDATE ON customer REFERENCING NEW TABLE AS fresh FOR EACH STATEMENT EXECUTE FUNCTION tally();
         CREATE TRIGGER i AFTER INSERT ON customer REFERENCING NEW TABLE AS fresh FOR EACH STATEMENT EXECUTE FUNCTION tally();",
    );
    branch.run("UPDATE customer SET credit = 1; UPDATE customer SET credit = 2 WHERE false");
    branch.run("INSERT INTO customer VALUES (7, 'x'), (1, 'y'), (8, 'z') ON CONFLICT (id) DO UPDATE SET name = excluded.name");
    let expected = branch.value(AUDIT);
    main.run("SELECT ramal_merge('b')");
    assert_eq!([main.value(AUDIT), expected], ["UPDATE3 UPDATE0 UPDATE1 INSERT2"; 2]);
}

#[test]
fn the_replay_has_mains_triggers_as_they_are_now() {
    let (_db, mut main, mut branch) = shop(&auditing("BEFORE UPDATE"));
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    main.run(&format!(
        "DROP TRIGGER note ON customer; {}",
        trigger("cap", "BEFORE UPDATE", "customer", "NEW.credit := 42; RETURN NEW;")
    ));
    assert_eq!(
        main.value("SELECT changed, records->0->'after'->'credit' FROM ramal_merge('b')"),
        "1|42"
    );
    assert_eq!(main.value(AUDIT), "NULL");
}

#[test]
fn an_entry_on_a_trigger_made_row_fails_unless_the_row_gets_the_same_key() {
    let (_db, mut main, mut branch) = shop(&auditing("AFTER INSERT"));
    branch.run("INSERT INTO customer (name) VALUES ('x'); UPDATE audit SET what = 'edited'");
    assert_eq!(main.fails("RM004", "SELECT ramal_merge('b')").detail_json()["index"], 3);

    let numbering =
        "INSERT INTO audit SELECT coalesce(max(id), 0) + 1, NEW.name FROM audit; RETURN NULL;";
    let (_db, mut main, mut branch) = shop(&format!(
        "INSERT INTO audit VALUES (1, 'old'); {}",
        trigger("number", "AFTER INSERT", "customer", numbering)
    ));
    branch.run("INSERT INTO customer (name) VALUES ('x'), ('y'); UPDATE audit SET what = 'was x' WHERE what = 'x'");
    // Now x would get 1, and y the key that x had.
    main.run("BEGIN; DELETE FROM audit");
    main.fails("RM004", "SELECT ramal_merge('b')");
    main.run("ROLLBACK; SELECT ramal_merge('b')");
    assert_eq!(main.value(AUDIT), "old was x y");
}

#[test]
fn a_trigger_can_ask_which_side_it_is_on() {
    let (_db, mut main, mut branch) = shop(&trigger(
        "ask",
        "AFTER UPDATE",
        "customer",
        "INSERT INTO audit (what) VALUES (ramal_current() || current_setting('ramal.branch')); RETURN NULL;",
    ));
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    assert_eq!(branch.value(AUDIT), "bb");
    branch.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(AUDIT), "mainmain");
}
