//! Roles, settings and kinds of statement in a replay.

use crate::support::{Database, Role};
use crate::{CREDITS, shop, trigger};

fn tenants() -> (Database, Role) {
    let db = Database::with(&format!(
        "CREATE TABLE doc (id int PRIMARY KEY, tenant text DEFAULT current_setting('app.tenant'), body text, who text);
         INSERT INTO doc VALUES (1, 'a', 'one'), (2, 'b', 'two');
         ALTER TABLE doc ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON doc USING (tenant = current_setting('app.tenant', true));
         GRANT ALL ON doc TO PUBLIC; {}",
        trigger("sign", "BEFORE INSERT OR UPDATE", "doc", "NEW.who := current_user || '/' || current_setting('TimeZone') || '/' || coalesce(current_setting('app.extra', true), ''); RETURN NEW;")
    ));
    let role = db.role("app");
    let mut session = db.session_as(&role);
    session.run("SELECT ramal_begin('b'); SET TimeZone = 'Asia/Tokyo'; SET app.tenant = a; UPDATE doc SET body = 'ONE'");
    session.run("SET app.tenant = b; INSERT INTO doc (id, body) VALUES (3, 'three')");
    (db, role)
}

#[test]
fn each_write_has_its_own_role_and_settings() {
    let (db, role) = tenants();
    let mut main = db.session();
    main.run(
        "SET app.extra = secret; SET app.tenant = z; SET TimeZone = UTC; SELECT ramal_merge('b')",
    );
    assert_eq!(
        main.rows("SELECT tenant, body, who FROM doc WHERE id <> 2 ORDER BY id"),
        [format!("a|ONE|{role}/Asia/Tokyo/"), format!("b|three|{role}/Asia/Tokyo/")]
    );
    assert_eq!(main.value("SELECT current_setting('app.tenant'), current_setting('app.extra'), current_setting('TimeZone')"), "z|secret|UTC");
    assert_eq!(main.value("SELECT count(*) FROM ramal.log_settings"), "0");
}

#[test]
fn present_privileges_and_policies_apply_unless_the_owner_waives_them() {
    let (db, role) = tenants();
    let (mut main, mut app) = (db.session(), db.session_as(&role));
    for (change, index, sqlstate) in [
        ("ALTER POLICY own ON doc USING (tenant = 'b')", 1, "P0002"),
        ("REVOKE INSERT ON doc FROM PUBLIC", 2, "42501"),
    ] {
        main.run(&format!("BEGIN; {change}"));
        let detail = main.fails("RM004", "SELECT ramal_merge('b')").detail_json();
        assert_eq!(
            (&detail["index"], &detail["error"]["sqlstate"]),
            (&index.into(), &sqlstate.into())
        );
        main.run("ROLLBACK");
    }
    main.run("REVOKE ALL ON doc FROM PUBLIC");
    app.fails("42501", "SELECT ramal_merge('b', authorize => false)");
    main.run("SELECT ramal_merge('b', authorize => false)");
    assert_eq!(main.value(&format!("SELECT count(*) FROM doc WHERE who LIKE '{role}/%'")), "2");
}

#[test]
fn an_actor_takes_the_place_of_each_role() {
    let (db, role) = tenants();
    let (other, mut app) = (db.role("other"), db.session_as(&role));
    let merge = format!("SELECT ramal_merge('b', actor => '{other}')");
    app.fails("42501", &merge);
    db.session().run(&format!("GRANT {other} TO {role}"));
    app.run(&merge);
    assert_eq!(
        db.session().value(&format!("SELECT count(*) FROM doc WHERE who LIKE '{other}/%'")),
        "2"
    );
}

#[test]
fn a_write_needs_only_the_rights_that_it_needed() {
    let db = Database::with(
        "CREATE SCHEMA private;
         CREATE TABLE private.account (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text, token text DEFAULT gen_random_uuid());
         CREATE TABLE dropbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), note text); INSERT INTO dropbox DEFAULT VALUES;
         CREATE VIEW account AS SELECT id, name FROM private.account;
         GRANT ALL ON account TO PUBLIC; GRANT INSERT (note), UPDATE (note) ON dropbox TO PUBLIC;",
    );
    let (role, mut main) = (db.role("app"), db.session());
    let mut app = db.session_as(&role);
    app.run("SELECT ramal_begin('b'); INSERT INTO account (name) VALUES ('x'); UPDATE account SET name = 'y'");
    app.run("INSERT INTO dropbox (note) VALUES ('a'); UPDATE dropbox SET note = 'b'");
    let token = main.value("SELECT after->>'token' FROM ramal_diff('b') LIMIT 1");
    main.run("BEGIN; REVOKE UPDATE ON account FROM PUBLIC");
    assert_eq!(main.fails("RM004", "SELECT ramal_merge('b')").detail_json()["index"], 2);
    main.run("ROLLBACK");
    assert_eq!(app.value("SELECT changed, records FROM ramal_merge('b')"), "3|[]");
    assert_eq!(
        main.value("SELECT *, (SELECT string_agg(note, '') FROM dropbox) FROM private.account"),
        format!("1|y|{token}|bb")
    );
}

#[test]
fn a_row_that_changes_partition_is_one_update() {
    let (_db, mut main, mut branch) = shop(&format!(
        "CREATE TABLE event (id int, year int, note text, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
         CREATE TABLE old PARTITION OF event FOR VALUES IN (1);
         CREATE TABLE new (note text, year int NOT NULL, id int NOT NULL); ALTER TABLE event ATTACH PARTITION new FOR VALUES IN (2);
         INSERT INTO event VALUES (1, 1, 'a'), (2, 1, 'b'); {}",
        trigger("mark", "BEFORE INSERT OR DELETE", "event", "NEW.note := NEW.note || '+'; RETURN coalesce(OLD, NEW);")
    ));
    branch.run("UPDATE event SET year = 2 WHERE id = 1; INSERT INTO event VALUES (3, 2, 'c'); UPDATE event SET note = note || '!' WHERE year = 2");
    assert_eq!(
        main.value("SELECT type, resource, key, input FROM ramal_log('b') LIMIT 1"),
        r#"update|event|{"id": 1, "year": 1}|{"year": 2}"#
    );
    main.run("SELECT ramal_merge('b')");
    assert_eq!(
        main.rows("SELECT tableoid::regclass, id, note FROM event ORDER BY id"),
        ["new|1|a+!", "old|2|b", "new|3|c+!"]
    );
}

#[test]
fn what_a_rule_wrote_is_not_written_twice() {
    let (_db, mut main, mut branch) = shop(
        "CREATE RULE note AS ON UPDATE TO customer DO ALSO INSERT INTO audit (what) VALUES (OLD.name);",
    );
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1; SELECT ramal_merge('b')");
    assert_eq!(main.value(&format!("SELECT what, ({CREDITS}) FROM audit")), "Ada|1:1 2:100 3:100");
}

#[test]
fn a_function_that_writes_within_a_statement_replays_within_it() {
    let (_db, mut main, mut branch) = shop(
        "CREATE FUNCTION greet(int) RETURNS int LANGUAGE sql AS 'INSERT INTO orders (customer_id, total) VALUES ($1, 0) RETURNING id';",
    );
    branch.run("INSERT INTO customer (name) VALUES ('x'), ('y') RETURNING greet(id)");
    branch.run("UPDATE orders SET id = DEFAULT WHERE id = 1; SELECT ramal_merge('b')");
    assert_eq!(
        main.rows("SELECT id, customer_id FROM orders ORDER BY id"),
        ["2|2", "3|4", "4|5", "5|1"]
    );
}

#[test]
fn large_values_arrive_whole() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE file (id int PRIMARY KEY, body text, n int); ALTER TABLE file ALTER body SET STORAGE EXTERNAL;
         INSERT INTO file SELECT g, (SELECT string_agg(md5((g * i)::text), '') FROM generate_series(1, 32768) i) FROM generate_series(1, 2) g;",
    );
    branch.run("UPDATE file SET n = 1; UPDATE file SET body = body || 'x' WHERE id = 2; INSERT INTO file SELECT 3, body FROM file WHERE id = 1");
    let sums = "SELECT id, n, md5(body) FROM file ORDER BY id";
    let expected = branch.rows(sums);
    main.run("VACUUM FULL file");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.rows(sums), expected);
}

#[test]
fn a_constraint_that_writes_fails_the_merge_rather_than_write_twice() {
    let (_db, mut main, mut branch) = shop(
        "CREATE FUNCTION noted() RETURNS boolean LANGUAGE sql AS 'INSERT INTO audit DEFAULT VALUES RETURNING true';
         ALTER TABLE customer ADD CHECK (noted()) NOT VALID;",
    );
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    assert!(main.fails("RM004", "SELECT ramal_merge('b')").message.contains("twice"));
}

#[test]
fn a_rule_for_replicas_stays_out_of_it() {
    let (_db, mut main, mut branch) = shop(
        "CREATE RULE quiet AS ON UPDATE TO customer DO INSTEAD NOTHING; ALTER TABLE customer ENABLE REPLICA RULE quiet;",
    );
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1; SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:1 2:100 3:100");
}
