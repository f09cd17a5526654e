//! Storage is made on first use, wherever that happens.

use crate::support::{Cluster, Database};
use crate::{CREDITS, SHOP, shop};

#[test]
fn it_is_made_in_place_when_no_worker_is_free() {
    let cluster = Cluster::new(&["max_worker_processes = 0"]);
    let db = cluster.database();
    let mut session = db.session();
    session.run(SHOP);
    session.run("SELECT ramal_begin('b')");
    session.run("BEGIN READ ONLY; SELECT * FROM orders; COMMIT");
    session.run("BEGIN; DECLARE c CURSOR FOR SELECT count(*) FROM customer; SAVEPOINT s; DELETE FROM customer WHERE id = 3");
    assert_eq!(session.value("FETCH c"), "3");
    session.run("ROLLBACK TO s; UPDATE customer SET credit = 1 WHERE id = 1; COMMIT");
    session.fails("23505", "UPDATE customer SET email = 'ada@x' WHERE id = 2");
    session.run("SELECT ramal_merge('b')");
    assert_eq!(session.value(CREDITS), "1:1 2:100 3:100");
}

#[test]
fn a_first_write_goes_through_while_a_migration_waits_for_it() {
    let (_db, main, mut branch) = shop("");
    branch.run("BEGIN; LOCK customer IN ROW EXCLUSIVE MODE");
    let migration = main.spawn_blocked("ALTER TABLE customer ADD x int DEFAULT 7");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1; COMMIT");
    migration.succeeds();
    assert_eq!(branch.value("SELECT credit, x FROM customer WHERE id = 1"), "1|7");
}

#[test]
fn only_the_partitions_that_get_rows_get_storage() {
    let db = Database::with(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id);
         DO $$ BEGIN FOR i IN 1..20 LOOP EXECUTE format('CREATE TABLE t%s PARTITION OF t FOR VALUES IN (%1$s)', i); END LOOP; END $$",
    );
    let mut session = db.session();
    session.run(
        "SELECT ramal_begin('b'); INSERT INTO t VALUES (3), (4); UPDATE t SET id = 5 WHERE id = 4",
    );
    assert_eq!(
        session.rows("SELECT relation FROM ramal.storage ORDER BY relation::text"),
        ["t3", "t4", "t5"]
    );
}

#[test]
fn dropping_the_extension_warns_and_leaves_nothing() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1");
    main.run("DROP EXTENSION ramal");
    assert!(main.notices().iter().any(|notice| notice.contains("1 open or proposed")));
    assert_eq!(main.value("SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'ramal%'"), "0");
    branch.fails("RM001", CREDITS);
    main.run("UPDATE customer SET credit = 2; CREATE EXTENSION ramal; SELECT ramal_begin('b'); UPDATE customer SET credit = 3 WHERE id = 1");
    assert_eq!(main.value(CREDITS), "1:3 2:2 3:2");
}

#[test]
fn a_table_past_the_limit_is_refused() {
    let columns: Vec<String> = (0..1501).map(|number| format!("c{number} bool")).collect();
    let (_db, _main, mut branch) = shop(&format!("CREATE TABLE wide ({});", columns.join(", ")));
    assert!(branch.fails("54000", "INSERT INTO wide DEFAULT VALUES").message.contains("1500"));
}

#[test]
fn the_worker_builds_an_index_on_a_large_twin_alone() {
    let cluster = Cluster::new(&["min_parallel_table_scan_size = 0", "log_min_messages = debug1"]);
    let db = cluster.database();
    let (mut main, mut branch) = (db.session(), db.session());
    main.run("CREATE TABLE t (id int PRIMARY KEY, n int) WITH (parallel_workers = 0)");
    branch
        .run("SELECT ramal_begin('b'); INSERT INTO t SELECT g, g FROM generate_series(1, 5000) g");
    main.run("CREATE INDEX ON t (n)");
    assert_eq!(branch.run("UPDATE t SET n = 0 WHERE n = 7"), 1);
    let log = cluster.log();
    let builds: Vec<_> = log
        .lines()
        .filter(|line| line.contains("_twin\" "))
        .filter(|line| line.contains("building index"))
        .collect();
    assert!(
        builds.len() >= 2 && builds.iter().all(|line| line.ends_with("serially")),
        "{builds:?}"
    );
}

#[test]
fn indexes_that_were_made_in_place_and_rolled_back_are_made_again() {
    for migration in [
        "ALTER TABLE t ALTER n TYPE bigint",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n)",
    ] {
        let (_db, _main, mut session) =
            shop("CREATE TABLE t (id text PRIMARY KEY, n int NOT NULL);");
        session.run("INSERT INTO t VALUES ('a', 1); SELECT ramal_begin('c')");
        session.run("INSERT INTO t VALUES ('a', 1); SELECT ramal_begin('d')");
        session.run(&format!("SELECT ramal_checkout('main'); BEGIN; {migration}"));
        session.run("SELECT ramal_checkout('d'); DELETE FROM t; SAVEPOINT s");
        session.fails("23502", "INSERT INTO t VALUES ('b', NULL) ON CONFLICT DO NOTHING");
        session.run("ROLLBACK TO s; INSERT INTO t VALUES ('b', 2), ('c', 3); COMMIT");
        assert_eq!(session.rows("SELECT * FROM t WHERE n = 2"), ["b|2"], "{migration}");
    }
}
