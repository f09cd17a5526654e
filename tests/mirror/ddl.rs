//! Migrations, and tables that come and go while the database is in use.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::json;

use crate::fixture::Mirror;
use crate::support::{Cluster, eventually, pause_worker};

const SHOP: &str = "
    CREATE TABLE customer (id int PRIMARY KEY, name text, ssn text);
    CREATE TABLE purchase (id int PRIMARY KEY, customer_id int REFERENCES customer, total int);
    INSERT INTO customer VALUES (1, 'Ann', 's1'), (2, 'Bob', 's2');
    INSERT INTO purchase VALUES (1, 1, 10), (2, 2, 20)";

const SALES: &str = "
    CREATE TABLE sale (id int, year int, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
    CREATE TABLE y1 PARTITION OF sale FOR VALUES IN (1); CREATE TABLE y2 PARTITION OF sale FOR VALUES IN (2);
    INSERT INTO sale VALUES (1, 1), (2, 1), (3, 2)";

fn ann(m: &Mirror) -> serde_json::Value {
    m.graph.value("MATCH (c:customer {id: 1}) RETURN properties(c)")
}

#[test]
fn columns_are_added_renamed_retyped_and_dropped() {
    let mut m = Mirror::of(SHOP);
    m.apply("ALTER TABLE customer ADD tier int DEFAULT 3");
    m.apply("ALTER TABLE customer RENAME name TO full_name");
    assert_eq!(ann(&m), json!({"id": 1, "full_name": "Ann", "ssn": "s1", "tier": 3}));
    m.apply("ALTER TABLE customer ALTER tier TYPE int USING tier * id * 2");
    m.apply("ALTER TABLE customer ALTER tier DROP DEFAULT, ALTER tier TYPE date USING '2020-01-01'::date + tier, DROP ssn");
    m.apply("ALTER TABLE customer DROP full_name; ALTER TABLE customer ADD full_name text; UPDATE customer SET full_name = 'B' WHERE id = 2");
    assert_eq!(ann(&m), json!({"id": 1, "tier": "2020-01-07"}));
    assert_eq!(m.graph.count("()-[:CUSTOMER]->()"), 2);
}

#[test]
fn keys_are_added_changed_and_dropped() {
    let mut m = Mirror::of(SHOP);
    m.apply("ALTER TABLE customer RENAME id TO number; ALTER TABLE purchase RENAME customer_id TO buyer_id");
    assert_eq!((m.graph.count("()-[:BUYER]->()"), m.graph.count("()-->()")), (2, 2));
    m.apply("ALTER TABLE purchase DROP CONSTRAINT purchase_customer_id_fkey");
    m.apply("ALTER TABLE customer ALTER number TYPE text USING 'c' || number; ALTER TABLE purchase ALTER buyer_id TYPE text USING 'c' || buyer_id");
    m.apply("ALTER TABLE purchase ADD FOREIGN KEY (buyer_id) REFERENCES customer");
    m.apply("ALTER TABLE purchase DROP CONSTRAINT purchase_pkey, ADD PRIMARY KEY (total, id); INSERT INTO purchase VALUES (1, 'c1', 30)");
    m.apply("DELETE FROM purchase WHERE total = 10; ALTER TABLE purchase DROP CONSTRAINT purchase_pkey, ADD PRIMARY KEY (id)");
    assert_eq!(m.graph.count("()-[:BUYER]->()"), 2);
}

#[test]
fn a_table_without_a_key_holds_the_mirror_up_until_it_has_one() {
    let mut m = Mirror::of(SHOP);
    m.pg.run("ALTER TABLE purchase DROP CONSTRAINT purchase_pkey");
    m.halts("missing_primary_key|purchase|NULL");
    m.pg.run("DELETE FROM purchase WHERE id = 1; INSERT INTO customer VALUES (3)");
    m.apply("ALTER TABLE purchase ADD PRIMARY KEY (id)");

    m.pg.run("ALTER TABLE purchase SET UNLOGGED");
    m.halts("table_unusable|purchase|NULL");
    assert!(
        m.pg.value("SELECT note FROM ramal.mirror_tables WHERE state = 'unusable'")
            .contains("SET LOGGED")
    );
    m.pg.run("DELETE FROM purchase");
    m.apply("ALTER TABLE purchase SET LOGGED");
}

#[test]
fn tables_are_renamed_swapped_moved_and_dropped() {
    let mut m = Mirror::of(SHOP);
    m.apply("ALTER TABLE customer RENAME TO client");
    assert_eq!((m.graph.count("(:purchase)-->(:client)"), m.graph.count("(:customer)")), (2, 0));
    m.apply("ALTER TABLE client RENAME TO x; ALTER TABLE purchase RENAME TO client; ALTER TABLE x RENAME TO purchase");
    m.apply("CREATE SCHEMA s; ALTER TABLE client SET SCHEMA s");
    m.apply("ALTER SCHEMA s RENAME TO t");
    assert_eq!(m.graph.count("(:`t.client`)-->(:purchase)"), 2);
    m.apply("DROP SCHEMA t CASCADE");
    assert_eq!(m.pg.rows("SELECT relation FROM ramal.mirror_mappings"), ["purchase"]);
    m.pg.run("DROP TABLE purchase");
    m.wait();
    assert_eq!((m.slots(), m.graph.count("(n)"), m.status("state")), (0, 0, "idle".into()));
}

#[test]
fn a_skipped_column_stays_skipped_and_an_allowed_one_allowed() {
    let mut m = Mirror::unmapped(&format!(
        "{SHOP}; CREATE TABLE person (ssn text); ALTER TABLE customer INHERIT person"
    ));
    m.apply("SELECT ramal_mirror('customer', skip => '{ssn}'), ramal_mirror('purchase', columns => '{id,total}', tenant_column => 'total')");
    m.apply("ALTER TABLE person RENAME ssn TO x; ALTER TABLE customer RENAME name TO ssn; ALTER TABLE person RENAME x TO name");
    m.apply("SELECT ramal_mirror('customer', on_truncate => 'mirror'); SELECT ramal_mirror_schema('public')");
    assert_eq!(ann(&m), json!({"id": 1, "ssn": "Ann"}));
    m.apply("ALTER TABLE purchase RENAME total TO amount; ALTER TABLE purchase ADD secret text DEFAULT 's'");
    assert_eq!(
        m.graph.value("MATCH (p:purchase {id: 1}) RETURN properties(p)"),
        json!({"id": 1, "amount": 10})
    );
    assert_eq!(m.graph.count("()-->()"), 0);
    m.apply("SELECT ramal_mirror('customer', skip => '{name,ssn}')");
    assert_eq!(ann(&m), json!({"id": 1}));
}

#[test]
fn partitions_are_made_attached_detached_truncated_and_dropped() {
    let mut m = Mirror::of(SALES);
    m.apply("CREATE TABLE y3 PARTITION OF sale FOR VALUES IN (3); INSERT INTO sale VALUES (4, 3); UPDATE sale SET year = 3 WHERE id = 1");
    m.pg.run("CREATE TABLE y4 (year int NOT NULL, id int NOT NULL); INSERT INTO y4 VALUES (4, 5)");
    m.apply("ALTER TABLE sale ATTACH PARTITION y4 FOR VALUES IN (4)");
    assert_eq!(
        m.pg.value("SELECT rows_copied FROM ramal.mirror_tables"),
        "3",
        "the old partitions were copied again"
    );
    m.apply("ALTER TABLE sale DETACH PARTITION y2 CONCURRENTLY");
    m.apply("INSERT INTO y2 VALUES (6, 2); TRUNCATE y3");
    m.apply("DROP TABLE y1");
    assert_eq!(m.graph.column("MATCH (s:sale) RETURN s.id"), json!([5]));
    m.pg.run("TRUNCATE sale");
    m.halts("truncate_halt|sale|truncate");
}

#[test]
fn rows_move_between_partitions_while_those_are_detached() {
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF p FOR VALUES FROM (0) TO (5); CREATE TABLE high PARTITION OF p DEFAULT;
         INSERT INTO p SELECT generate_series(1, 6), 'old'",
    );
    m.apply(
        "ALTER TABLE p DETACH PARTITION low; ALTER TABLE p DETACH PARTITION high;
         INSERT INTO high VALUES (4, 'new'); DELETE FROM low WHERE id = 4;
         ALTER TABLE p ATTACH PARTITION low FOR VALUES FROM (0) TO (4); ALTER TABLE p ATTACH PARTITION high DEFAULT",
    );
}

#[test]
fn types_change_under_their_columns() {
    let mut m = Mirror::of(
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, m mood);
         CREATE TABLE t (id mood PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY, p pair[]);
         INSERT INTO t VALUES ('sad'); INSERT INTO u VALUES (1, ARRAY[(1, 'sad')::pair])",
    );
    m.apply("ALTER TYPE mood ADD VALUE 'glad'");
    m.apply("INSERT INTO t VALUES ('glad'); ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'");
    m.apply("ALTER TYPE pair ADD ATTRIBUTE b int");
    m.apply("UPDATE u SET p[1].b = 2");
    m.apply("ALTER TYPE pair DROP ATTRIBUTE b, ADD ATTRIBUTE c int");
    assert_eq!(m.graph.value("MATCH (n:u) RETURN n.p"), json!(["(1,blue,)"]));
}

#[test]
fn ddl_that_is_undone_before_the_worker_sees_it_leaves_no_drift() {
    let cluster = Cluster::new(&[]);
    let mut m = Mirror::on(&cluster, &format!("{SHOP}; {SALES}")).mapped();
    for steps in [
        &[
            "ALTER TABLE purchase ALTER total TYPE text",
            "UPDATE purchase SET total = '7'",
            "ALTER TABLE purchase ALTER total TYPE int USING 5",
        ][..],
        &[
            "ALTER TABLE purchase REPLICA IDENTITY NOTHING",
            "UPDATE purchase SET id = id + 10",
            "ALTER TABLE purchase REPLICA IDENTITY DEFAULT",
        ],
        &[
            "ALTER TABLE sale DETACH PARTITION y1",
            "DELETE FROM y1 WHERE id = 1",
            "ALTER TABLE sale ATTACH PARTITION y1 FOR VALUES IN (1)",
        ],
        &[
            "ALTER TABLE purchase SET UNLOGGED",
            "DELETE FROM purchase WHERE id = 11",
            "ALTER TABLE purchase SET LOGGED",
        ],
        &[
            "ALTER TABLE purchase SET UNLOGGED",
            "DELETE FROM purchase",
            "ALTER TABLE purchase SET LOGGED",
        ],
    ] {
        let worker = m.status("pid").parse().unwrap();
        let paused = pause_worker(&mut m.pg, worker).unwrap();
        steps.iter().for_each(|step| _ = m.pg.run(step));
        drop(paused);
        m.check();
    }
}

#[test]
fn maintenance_copies_nothing() {
    let (mut m, proxy) = Mirror::behind_proxy(SHOP);
    let sessions = proxy.requests("/begin/");
    for statement in [
        "ANALYZE",
        "VACUUM FULL customer",
        "CLUSTER purchase USING purchase_pkey",
        "REINDEX TABLE CONCURRENTLY customer",
        "CREATE INDEX ON purchase (total)",
        "ALTER TABLE customer ALTER name SET DEFAULT 'x', ALTER name SET NOT NULL",
        "GRANT SELECT ON customer TO PUBLIC",
    ] {
        m.pg.run(statement);
        m.pg.run("UPDATE purchase SET total = total + 1");
    }
    m.check();
    assert_eq!(proxy.requests("/begin/"), sessions);
}

#[test]
fn a_migration_never_empties_a_type_and_shows_its_progress() {
    let mut m = Mirror::of(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 9000)",
    );
    assert_eq!(m.pg.value("SELECT state, rows_copied FROM ramal.mirror_tables"), "streaming|9000");
    m.set("ramal.faults", "mirror_mid_copy=sleep:3000");
    m.wait();
    m.pg.run("ALTER TABLE t ALTER id TYPE text");
    let (mut was_incomplete, mut was_under_way) = (false, false);
    eventually("the copy", || {
        assert!(m.graph.count("(:t)") >= 9000);
        was_incomplete |= m.graph.checkpoint()["complete"] == false;
        was_under_way |=
            m.pg.value("SELECT state, rows_copied > 0 FROM ramal.mirror_tables") == "copying|t";
        was_incomplete && m.status("state") == "streaming"
    });
    assert!(was_under_way);
    assert_eq!(m.graph.count("(n:t) WHERE n.id STARTS WITH ''"), m.graph.count("(:t)"));
    assert_eq!(m.graph.count("(:t)"), 9000);
}

#[test]
fn other_tables_go_on_while_a_copy_waits_for_an_old_transaction() {
    let cluster = Cluster::new(&[]);
    let (mut m, mut old) = (Mirror::on(&cluster, SHOP).mapped(), cluster.session());
    old.run("BEGIN; SELECT pg_current_xact_id()");
    m.pg.run("ALTER TABLE purchase ADD n int DEFAULT 1; INSERT INTO purchase VALUES (3, 1)");
    for (id, ddl) in [
        (3, ""),
        (4, "ALTER TABLE purchase ALTER total TYPE int USING 5"),
        (5, "ALTER TABLE purchase DROP n"),
    ] {
        m.pg.run(&format!(
            "{ddl}; INSERT INTO customer VALUES ({id}); UPDATE purchase SET customer_id = {id}"
        ));
        eventually("the other table", || m.graph.count("(:customer)") == id);
    }
    assert_eq!(m.status("state, hint LIKE '%older write transactions%'"), "copying|t");
    assert_eq!(m.graph.checkpoint()["complete"], false);
    old.run("COMMIT");
    m.check();
}

#[test]
fn a_skipped_column_stays_out_when_its_table_becomes_a_partition() {
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY, ssn text) PARTITION BY RANGE (id);
         CREATE TABLE old (id int PRIMARY KEY, ssn text); INSERT INTO old VALUES (1, 's');
         SELECT ramal_mirror('old', skip => '{ssn}')",
    );
    m.pg.run("ALTER TABLE p ATTACH PARTITION old DEFAULT");
    m.wait();
    assert_eq!(
        m.graph.value("MATCH (n) WHERE n.id = 1 RETURN [labels(n), properties(n)]"),
        json!([["p"], {"id": 1}])
    );
}

#[test]
fn a_copy_gets_out_of_the_way_of_ddl() {
    let (mut m, proxy) = Mirror::behind_proxy("CREATE TABLE small (id int PRIMARY KEY)");
    proxy.always_on("INSERT INTO `big`", crate::support::ProxyFault::Hang);
    m.pg.run("CREATE TABLE big (id int PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 30000); SELECT ramal_mirror('big')");
    proxy.wait_past(0);
    m.pg.run("SET lock_timeout = '10s'; DELETE FROM big WHERE id > 5; ALTER TABLE big ADD n int DEFAULT 1");
    proxy.clear();
    m.check();
}

#[test]
fn a_table_that_is_mirrored_again_before_its_removal_ends_is_copied_again() {
    let (mut m, proxy) = Mirror::behind_proxy(SHOP);
    proxy.always_on("ORDER BY @rid", crate::support::ProxyFault::Reset);
    m.pg.run("SELECT ramal_unmirror('purchase'); DELETE FROM purchase WHERE id = 1");
    proxy.wait_past(0);
    m.pg.run("SELECT ramal_mirror('purchase')");
    proxy.clear();
    m.check();
}

#[test]
fn tables_are_added_and_removed_and_verified_under_load() {
    let mut m = Mirror::unmapped(
        "CREATE TABLE p (id int PRIMARY KEY, n int); CREATE TABLE c (id serial PRIMARY KEY, p_id int REFERENCES p ON UPDATE CASCADE);
         INSERT INTO p SELECT generate_series(1, 100), 0; INSERT INTO c (p_id) SELECT 1 + i % 100 FROM generate_series(1, 2000) i",
    );
    let (mut writer, is_done) = (m.db.session(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _stop = scopeguard::guard((), |()| is_done.store(true, SeqCst));
        scope.spawn(|| {
            for round in (1..).take_while(|_| !is_done.load(SeqCst)) {
                let parent = 1 + round % 100;
                writer.run(&format!(
                    "UPDATE p SET n = n + 1, id = -id WHERE abs(id) = {parent}; DELETE FROM c WHERE id = {round};
                     INSERT INTO c (p_id) SELECT id FROM p WHERE abs(id) = {parent}; SELECT pg_sleep(0.01)"
                ));
            }
        });
        for step in [
            "ramal_mirror('c')",
            "ramal_mirror('p')",
            "ramal_unmirror('c')",
            "ramal_mirror('c')",
            "ramal_resync('p')",
        ] {
            m.pg.run(&format!("SELECT {step}"));
            m.wait();
        }
        assert_eq!(m.verify(), [""; 0]);
    });
    m.check();
    assert!(m.status("transactions_applied").parse::<u32>().unwrap() > 5);
}
