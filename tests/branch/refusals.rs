//! What a branch cannot hold is refused, and what lies outside it works as usual.

use crate::{CREDITS, shop, trigger};

#[test]
fn what_would_change_main_is_refused() {
    let (_db, mut main, mut branch) = shop(
        "CREATE MATERIALIZED VIEW totals AS SELECT 1;
         CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
         CREATE FOREIGN TABLE far (id int) SERVER files OPTIONS (filename '/dev/null');
         CREATE TABLE heap (n int); INSERT INTO heap VALUES (1);
         SELECT lo_create(4242);",
    );
    for sql in [
        "CREATE TABLE t (id int)",
        "CREATE TABLE t AS SELECT 1",
        "EXPLAIN ANALYZE CREATE TABLE t AS SELECT 1",
        "PREPARE p AS SELECT INTO t; EXPLAIN ANALYZE EXECUTE p",
        "ALTER TABLE customer ADD x int",
        "CREATE INDEX ON customer (name)",
        "DROP TABLE audit",
        "TRUNCATE orders",
        "GRANT SELECT ON customer TO PUBLIC",
        "COMMENT ON TABLE customer IS 'x'",
        "REFRESH MATERIALIZED VIEW totals",
        "LOCK customer",
        "VACUUM customer",
        "INSERT INTO far VALUES (1)",
        "UPDATE pg_class SET relname = relname WHERE false",
        "SELECT setval('customer_id_seq', 1)",
        "SELECT lo_put(4242, 0, 'x')",
        "SELECT lo_unlink(4242)",
        "UPDATE heap SET n = 2",
        "DELETE FROM heap",
    ] {
        assert!(!branch.fails("0A000", sql).hint.is_empty(), "{sql}");
    }
    branch.run("ANALYZE customer");
    assert_eq!(main.value("SELECT count(*), nextval('customer_id_seq') FROM orders"), "2|4");
}

#[test]
fn a_table_without_a_key_takes_inserts_and_changes_to_them() {
    let (_db, mut main, mut branch) =
        shop("CREATE TABLE heap (n int, tag text); INSERT INTO heap VALUES (1, 'main');");
    branch.run("INSERT INTO heap VALUES (1, 'b'), (1, 'b'), (2, 'b'), (3, 'b')");
    assert_eq!(branch.rows("SELECT n FROM heap"), ["1", "1", "1", "2", "3"]);
    branch.run("UPDATE heap SET n = 20 WHERE n = 2; UPDATE heap SET n = n + 1 WHERE n = 20; DELETE FROM heap WHERE n = 3");
    assert_eq!(branch.rows("SELECT n FROM heap WHERE tag = 'main' FOR UPDATE"), ["1"]);
    assert_eq!(
        branch.rows("SELECT key, after->'n' FROM ramal_diff('b')"),
        ["NULL|1", "NULL|1", "NULL|21"]
    );
    branch.run("SELECT ramal_rebase('b'); SELECT ramal_merge('b')");
    assert_eq!(main.rows("SELECT * FROM heap ORDER BY 1, 2"), ["1|b", "1|b", "1|main", "21|b"]);
    assert_eq!(main.rows("SELECT after->'n' FROM ramal_diff('b')"), ["1", "1", "21"]);
}

#[test]
fn temporary_tables_work_and_what_their_triggers_write_is_merged() {
    let (_db, mut main, mut branch) = shop(
        "CREATE FUNCTION spend() RETURNS trigger LANGUAGE plpgsql AS $$
         BEGIN UPDATE customer SET credit = credit - NEW.n WHERE id = 1; RETURN NEW; END $$;",
    );
    branch.run(
        "CREATE TEMP TABLE staged AS SELECT 1 AS n; CREATE INDEX ON staged (n); ANALYZE staged; TRUNCATE staged;
         CREATE TRIGGER spend AFTER INSERT ON staged FOR EACH ROW EXECUTE FUNCTION spend();
         INSERT INTO staged VALUES (3), (4); DROP TABLE staged",
    );
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:100");
    branch.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:93 2:100 3:100");
}

#[test]
fn notifications_wait_for_the_replay_of_their_trigger() {
    let (_db, mut main, mut branch) = shop(&format!(
        "{} CREATE FUNCTION shout() RETURNS void LANGUAGE sql AS $$ SELECT pg_notify('news', 'inlined') $$;",
        trigger(
            "tell",
            "AFTER UPDATE",
            "customer",
            "PERFORM pg_notify('news', 'row ' || NEW.id); RETURN NULL;"
        )
    ));
    main.run("LISTEN news");
    branch.run("NOTIFY news, 'plain'; SELECT pg_notify('news', 'called'), shout(); UPDATE customer SET credit = 0 WHERE id = 2");
    branch.run("BEGIN; SELECT ramal_checkout('main'); SELECT pg_notify('news', 'on main'); SELECT ramal_checkout('b')");
    branch.run("UPDATE customer SET credit = 0 WHERE id = 3; SELECT ramal_merge('b'); COMMIT");
    main.run("SELECT 1");
    let mut notifications = main.client.notifications();
    let mut heard = Vec::new();
    while let Some(notification) = postgres::fallible_iterator::FallibleIterator::next(
        &mut notifications.timeout_iter(std::time::Duration::from_millis(300)),
    )
    .unwrap()
    {
        heard.push(notification.payload().to_owned());
    }
    assert_eq!(heard, ["on main", "row 2", "row 3"]);
}

#[test]
fn a_passthrough_table_is_written_for_real() {
    let (_db, mut main, mut branch) = shop("CREATE TABLE login (id int PRIMARY KEY);");
    main.run("SELECT ramal_passthrough('login'), ramal_passthrough('orders')");
    branch.run("INSERT INTO login VALUES (1)");
    assert_eq!(main.value("SELECT id, (SELECT count(*) FROM ramal_log('b')) FROM login"), "1|0");
    assert!(
        branch
            .fails("0A000", "INSERT INTO orders (customer_id) VALUES (1)")
            .message
            .contains("orders_customer_id_fkey")
    );
    branch.fails("0A000", "DELETE FROM customer WHERE id = 1");
    main.run("SELECT ramal_passthrough('login', false)");
    branch.run("INSERT INTO login VALUES (2)");
    assert_eq!(main.value("SELECT count(*) FROM login"), "1");
    main.fails("55000", "SELECT ramal_passthrough('login')");
}

#[test]
fn branching_is_refused_while_a_publication_would_send_it() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    main.run("CREATE PUBLICATION everything FOR ALL TABLES");
    assert!(main.fails("55000", "SELECT ramal_begin()").message.contains("everything"));
    branch.fails("55000", "UPDATE customer SET credit = 2 WHERE id = 1");
    branch.run("SET ramal.allow_publication = on; UPDATE customer SET credit = 2 WHERE id = 1");
    main.run("ALTER TABLE customer RENAME credit TO balance; SELECT ramal_merge('b'); SELECT ramal_prune('0 s')");
    assert_eq!(main.value("SELECT balance FROM customer WHERE id = 1"), "2");
}

#[test]
fn errors_keep_the_fields_that_drivers_read() {
    let (_db, main, branch) =
        shop("ALTER TABLE customer ADD CONSTRAINT solvent CHECK (credit >= 0);");
    let fields = [main, branch].map(|mut session| {
        [
            "UPDATE customer SET credit = -1",
            "UPDATE customer SET email = 'bo@x' WHERE id = 1",
            "INSERT INTO orders (customer_id) VALUES (9)",
        ]
        .map(|sql| {
            let error =
                session.client.batch_execute(&format!("DO $$ BEGIN {sql}; END $$")).unwrap_err();
            let error = error.as_db_error().unwrap();
            [
                error.schema(),
                error.table(),
                error.constraint(),
                error.detail(),
                error.where_(),
                Some(error.message()),
            ]
            .map(|field| field.unwrap().to_owned())
        })
    });
    assert_eq!(fields[0], fields[1]);
}

#[test]
fn a_table_that_has_just_got_its_name_is_not_taken_for_a_temporary_one() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("BEGIN; SELECT to_regclass('live')");
    main.run("ALTER TABLE orders RENAME TO live");
    branch.fails("0A000", "TRUNCATE live");
}

#[test]
fn a_write_that_no_merge_would_repeat_is_refused() {
    let (_db, mut main, mut branch) = shop(
        "CREATE TABLE login (id int) PARTITION BY LIST (id); CREATE TABLE other PARTITION OF login DEFAULT;
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit DEFAULT VALUES; RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER note AFTER INSERT ON other INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
         SELECT ramal_passthrough('login');",
    );
    branch.fails("0A000", "INSERT INTO login VALUES (1)");
    main.run("CREATE TEMP TABLE staged (x text); CREATE TRIGGER note AFTER INSERT ON staged FOR EACH ROW EXECUTE FUNCTION note()");
    main.fails("0A000", "INSERT INTO staged SELECT ramal_checkout('b')");
}

#[test]
fn passing_through_waits_for_a_branch_that_is_writing() {
    let (_db, main, mut branch) = shop("");
    branch.run("BEGIN; INSERT INTO audit DEFAULT VALUES");
    let passing = main.spawn_blocked("SELECT ramal_passthrough('audit')");
    branch.run("COMMIT");
    passing.fails("55000");
}
