//! Migrations on main succeed as they would without ramal, and open branches follow them.

use crate::{CREDITS, shop, stale_rows};

const WRITES: &str = "UPDATE customer SET credit = 1 WHERE id = 1; INSERT INTO customer (name, credit) VALUES ('Di', 4); SELECT * FROM customer";

/// After each migration the branch shows `expected` for `query`, is not stale, and merges into the same.
fn assert_follows(migrations: &[&str], query: &str, expected: &str) {
    let (_db, mut main, mut branch) =
        shop("CREATE TYPE mood AS ENUM ('ok'); CREATE DOMAIN points AS int;");
    branch.run(WRITES);
    migrations.iter().for_each(|migration| _ = main.run(migration));
    assert_eq!(branch.value(query), expected, "{migrations:?}");
    assert_eq!(stale_rows(&mut main), [""; 0], "{migrations:?}");
    branch.run("UPDATE customer SET name = name WHERE id = 2; SELECT ramal_merge('b')");
    assert_eq!(main.value(query), expected, "{migrations:?}");
}

fn all(column: &str) -> String {
    format!("SELECT string_agg(coalesce(({column})::text, '-'), ' ' ORDER BY id) FROM customer")
}

#[test]
fn added_columns() {
    assert_follows(&["ALTER TABLE customer ADD x int"], &all("x"), "- - - -");
    assert_follows(
        &[
            "ALTER TABLE customer ADD x mood NOT NULL DEFAULT 'ok'",
            "ALTER TYPE mood RENAME VALUE 'ok' TO 'fine'",
        ],
        &all("x"),
        "fine fine fine fine",
    );
    assert_follows(
        &["ALTER TABLE customer ADD x uuid NOT NULL DEFAULT gen_random_uuid()"],
        "SELECT count(DISTINCT x) FROM customer",
        "4",
    );
    assert_follows(
        &["ALTER TABLE customer ADD x int GENERATED ALWAYS AS (credit * 2) STORED"],
        &all("x"),
        "2 200 200 8",
    );
}

#[test]
fn renamed_and_dropped_columns() {
    assert_follows(
        &["ALTER TABLE customer RENAME credit TO balance", "ALTER TABLE customer ADD credit int"],
        &all("balance, credit"),
        "(1,) (100,) (100,) (4,)",
    );
    assert_follows(
        &[
            "ALTER TABLE customer RENAME id TO k",
            "ALTER TABLE customer RENAME k TO id",
            "ALTER TABLE customer DROP email",
        ],
        &all("credit"),
        "1 100 100 4",
    );
    assert_follows(
        &["ALTER TABLE customer ADD x mood", "ALTER TABLE customer DROP x", "DROP TYPE mood"],
        &all("credit"),
        "1 100 100 4",
    );
    assert_follows(
        &["ALTER TABLE customer ADD x mood", "DROP TYPE mood CASCADE"],
        &all("credit"),
        "1 100 100 4",
    );
    assert_follows(
        &["ALTER TABLE customer RENAME TO client", "CREATE VIEW customer AS TABLE client"],
        &all("credit"),
        "1 100 100 4",
    );
}

#[test]
fn retyped_columns() {
    assert_follows(
        &["ALTER TABLE customer ALTER id TYPE bigint, ALTER name TYPE varchar(20)"],
        &all("name"),
        "Ada Bo Cy Di",
    );
    assert_follows(&["ALTER TABLE customer ALTER name TYPE varchar"], &all("name"), "Ada Bo Cy Di");
    assert_follows(
        &["ALTER TABLE customer ALTER credit TYPE int USING credit * 100 + length(name)"],
        &all("credit"),
        "103 10002 10002 402",
    );
    assert_follows(
        &[
            "ALTER TABLE customer ALTER credit TYPE points",
            "ALTER DOMAIN points ADD CHECK (VALUE > 0)",
        ],
        &all("credit"),
        "1 100 100 4",
    );
}

#[test]
fn indexes_and_keys() {
    let function = "CREATE FUNCTION twice(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN 2 * $1; END'";
    let by_index = "SET enable_seqscan = off; SELECT id FROM customer WHERE twice(credit) = 8";
    assert_follows(
        &[function, "CREATE INDEX CONCURRENTLY ON customer (twice(credit))"],
        by_index,
        "4",
    );
    assert_follows(
        &[
            "REINDEX SCHEMA CONCURRENTLY public",
            "REINDEX SCHEMA CONCURRENTLY ramal_store",
            "REINDEX SCHEMA CONCURRENTLY ramal",
        ],
        &all("credit"),
        "1 100 100 4",
    );
    let swap_key =
        "ALTER TABLE customer DROP CONSTRAINT customer_pkey CASCADE, ADD PRIMARY KEY (name)";
    assert_follows(&[swap_key], &all("credit"), "1 100 100 4");

    let (_db, mut main, mut branch) =
        shop(&format!("{function}; CREATE INDEX doubled ON customer (twice(credit));"));
    branch.run(WRITES);
    main.run("DROP INDEX CONCURRENTLY doubled");
    main.run("DROP FUNCTION twice");
    assert_eq!(branch.value(CREDITS), "1:1 2:100 3:100 4:4");
}

#[test]
fn a_branchs_rows_never_fail_mains_migration() {
    let (db, mut main, mut branch) = shop("");
    let mut other = db.session();
    branch.run("UPDATE customer SET name = 'Bo', credit = 0 WHERE id = 1");
    other.run("SELECT ramal_begin('c'); UPDATE customer SET credit = 5 WHERE id = 3");
    main.run("CREATE UNIQUE INDEX ON customer (name); CREATE INDEX ON customer ((100 / credit)); ALTER TABLE customer ADD CHECK (credit > 0)");
    assert_eq!(
        other.value("SET enable_seqscan = off; SELECT id FROM customer WHERE 100 / credit = 20"),
        "3"
    );
    assert_eq!(stale_rows(&mut main), [r#"customer|{"id": 1}|taken|written"#]);
    other.run("SELECT ramal_merge('c')");
}

#[test]
fn a_migration_that_loses_what_a_branch_wrote_stops_its_merge_and_no_other() {
    for (migration, named) in [
        ("ALTER TABLE customer DROP email", "column email"),
        ("ALTER TABLE customer ALTER email TYPE varchar(5)", "column email"),
        ("ALTER TABLE customer DROP email, ADD email text", "column email"),
        ("ALTER TABLE customer ALTER name TYPE text USING name || email", "column name"),
        ("DROP TABLE audit", "audit"),
    ] {
        let (db, mut main, mut branch) = shop("");
        branch.run("UPDATE customer SET credit = 1 WHERE id = 1; INSERT INTO audit DEFAULT VALUES; UPDATE customer SET email = 'much too long' WHERE id = 2");
        let mut other = db.session();
        other.run("SELECT ramal_begin('c'); UPDATE customer SET credit = 3 WHERE id = 3");
        main.run(migration);
        assert!(
            main.fails("RM004", "SELECT ramal_merge('b')").message.contains(named),
            "{migration}"
        );
        assert!(main.value("SELECT problem FROM ramal.branches WHERE name = 'b'").contains(named));
        main.fails("RM004", "SELECT ramal_rebase('b')");
        other.run("SELECT ramal_merge('c')");
        main.run("SELECT ramal_rebase('b', prefer => 'main'); SELECT ramal_merge('b')");
        assert_eq!(main.value(CREDITS), "1:1 2:100 3:3");
    }
}

#[test]
fn a_migration_that_is_rolled_back_leaves_branches_as_they_were() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WRITES);
    main.run("BEGIN; ALTER TABLE customer DROP credit, ALTER name TYPE int USING 0; DROP TABLE orders; ROLLBACK");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:1 2:100 3:100 4:4");
}

#[test]
fn a_table_and_its_owner_can_go() {
    let (db, mut main, mut branch) = shop("");
    let (first, second) = (db.role("first"), db.role("second"));
    main.run(&format!("ALTER TABLE customer OWNER TO {first}"));
    branch.run(WRITES);
    main.run(&format!(
        "ALTER TABLE customer OWNER TO {second}; DROP ROLE {first}; CREATE ROLE {first}"
    ));
    main.run("DROP SCHEMA public CASCADE");
    assert_eq!(
        main.value(
            "SELECT count(*) FROM pg_class WHERE relnamespace::regnamespace::text = 'ramal_store'"
        ),
        "0"
    );
}

#[test]
fn event_triggers_do_not_see_ramals_own_tables_being_made() {
    let (_db, _main, mut branch) = shop(
        "CREATE FUNCTION frozen() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no DDL''; END';
         CREATE EVENT TRIGGER frozen ON ddl_command_start EXECUTE FUNCTION frozen();",
    );
    branch.run(WRITES);
    assert_eq!(branch.value(CREDITS), "1:1 2:100 3:100 4:4");
}

#[test]
fn an_inserted_row_keeps_the_default_that_a_new_column_came_with() {
    assert_follows(
        &[
            "ALTER TABLE customer ADD x int NOT NULL DEFAULT 4",
            "ALTER TABLE customer ALTER x DROP DEFAULT",
        ],
        &all("x"),
        "4 4 4 4",
    );
}

#[test]
fn an_event_trigger_may_alter_the_table_too() {
    let adding = "CREATE FUNCTION stamp() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
                      IF EXISTS (SELECT FROM pg_attribute WHERE attname = 'balance') AND NOT EXISTS (SELECT FROM pg_attribute WHERE attname = 'x') THEN ALTER TABLE customer ADD x int DEFAULT 5; END IF;
                  END $$; CREATE EVENT TRIGGER stamp ON ddl_command_end EXECUTE FUNCTION stamp()";
    assert_follows(
        &[adding, "ALTER TABLE customer RENAME credit TO balance"],
        &all("balance + x"),
        "6 105 105 9",
    );
}

#[test]
fn a_merge_that_would_land_something_else_is_refused_with_the_cause() {
    for (table, write, migration, cause) in [
        (
            "(id int PRIMARY KEY, a int, g int GENERATED ALWAYS AS (a * 2) STORED)",
            "UPDATE t SET a = 5",
            "ALTER TABLE t ALTER g DROP EXPRESSION",
            "no longer generated",
        ),
        (
            "(id int, a int)",
            "INSERT INTO t VALUES (2); DELETE FROM t WHERE id = 2",
            "ALTER TABLE t ADD k serial PRIMARY KEY",
            "the key of t",
        ),
        (
            "(id int PRIMARY KEY, a int) PARTITION BY LIST (id); CREATE TABLE p PARTITION OF t DEFAULT",
            "UPDATE t SET a = 5",
            "ALTER TABLE t DETACH PARTITION p",
            "no longer part",
        ),
    ] {
        let (_db, mut main, mut branch) =
            shop(&format!("CREATE TABLE t {table}; INSERT INTO t VALUES (1, 1);"));
        branch.run(write);
        main.run(migration);
        assert!(
            main.fails("RM004", "SELECT ramal_merge('b')").message.contains(cause),
            "{migration}"
        );
    }
}
