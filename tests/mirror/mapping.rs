//! Choosing what to mirror: what is refused, and who may.

use serde_json::json;

use crate::fixture::{Mirror, NOTES};

const AWKWARD: &str = r#"
    CREATE TABLE good (id int PRIMARY KEY, org text, "Secret" text);
    CREATE TABLE keyless (id int);
    CREATE TABLE deferring (id int PRIMARY KEY DEFERRABLE);
    CREATE TABLE anonymous (id int PRIMARY KEY); ALTER TABLE anonymous REPLICA IDENTITY NOTHING;
    CREATE TABLE askew (id int PRIMARY KEY, n int NOT NULL UNIQUE); ALTER TABLE askew REPLICA IDENTITY USING INDEX askew_n_key;
    CREATE TABLE indexed (n int NOT NULL UNIQUE); ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_n_key;
    CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY);
    CREATE TABLE "a*b" (id int PRIMARY KEY);
    CREATE MATERIALIZED VIEW summary AS SELECT 1;
    CREATE VIEW plain AS SELECT 1"#;

#[test]
fn what_cannot_work_is_refused_with_the_fix_in_the_hint() {
    let mut m =
        Mirror::unmapped(&format!("{AWKWARD}; CREATE TEMP TABLE passing (id int PRIMARY KEY)"));
    for (arguments, hint) in [
        ("'keyless'", "Add a primary key"),
        ("'deferring'", "NOT DEFERRABLE"),
        ("'anonymous'", "REPLICA IDENTITY DEFAULT"),
        ("'askew'", "REPLICA IDENTITY DEFAULT"),
        ("'unlogged'", "SET LOGGED"),
        ("'passing'", "lasting"),
        ("'plain'", "tables"),
        ("'pg_class'", "your own"),
        ("'ramal.mirror_mappings'", "your own"),
        ("'\"a*b\"'", "label"),
        ("'good', label => repeat('x', 200)", "label"),
        ("'good', skip => '{id}'", "out of skip"),
        ("'good', columns => '{org}'", "add it to columns"),
        ("'good', skip => '{org}', tenant_column => 'org'", "tenant_column"),
        ("'good', skip => '{secret}'", "case-sensitive"),
        ("'good', tenant_column => 'nothing'", "case-sensitive"),
        ("'good', on_truncate => 'ignore'", "one of the two"),
        ("NULL", "Pass a value"),
    ] {
        let error = m.pg.fails("22023", &format!("SELECT ramal_mirror({arguments})"));
        assert!(error.hint.contains(hint), "{arguments}: {error:?}");
    }
    for call in [
        "ramal_unmirror('good')",
        "ramal_verify('good')",
        "ramal_resync('good')",
        "ramal_mirror_edge('good', 'x', 'X')",
    ] {
        assert!(m.pg.fails("22023", &format!("SELECT {call}")).message.contains("is not mirrored"));
    }
    m.pg.fails("22023", "SELECT ramal_mirror_schema(4000000000)");
    m.pg.run("BEGIN; SELECT ramal_mirror('good'); ROLLBACK");
    m.wait();
    assert_eq!((m.status("state, applied_lsn"), m.slots()), ("idle|NULL".into(), 0));

    m.pg.run(
        "SELECT ramal_mirror('good', label => 'indexed'), ramal_mirror('\"a*b\"', label => 'ab')",
    );
    for arguments in ["'indexed'", "'good', label => 'ab'", "'good', label => 'RamalCheckpoint'"] {
        m.pg.fails("42710", &format!("SELECT ramal_mirror({arguments})"));
    }
}

#[test]
fn a_schema_is_mirrored_as_far_as_it_can_be() {
    let mut m = Mirror::unmapped(AWKWARD);
    m.pg.run("SELECT ramal_mirror('good', label => 'Good', skip => '{Secret}', on_truncate => ' Mirror')");
    let outcomes = m.pg.rows(
        "SELECT relation, label, kind, split_part(note, '.', 1) FROM ramal_mirror_schema('public')",
    );
    let identity = "its replica identity, or that of a partition, does not include its key";
    let expected = [
        "\"a*b\"|NULL|skipped|ArcadeDB cannot name a type \"a*b\"",
        &format!("anonymous|NULL|skipped|{identity}"),
        &format!("askew|NULL|skipped|{identity}"),
        "deferring|NULL|skipped|its primary key is deferrable",
        "good|Good|vertex|already mirrored",
        "indexed|indexed|vertex|NULL",
        "keyless|NULL|skipped|it has no primary key",
        "summary|NULL|skipped|it is not a table",
        "unlogged|NULL|skipped|it, or a partition, is not a logged heap table",
    ];
    assert_eq!(outcomes, expected);
    m.apply("INSERT INTO good VALUES (1, 'a', 's'); INSERT INTO indexed VALUES (1), (2)");
    m.apply("UPDATE indexed SET n = 3 WHERE n = 1; DELETE FROM indexed WHERE n = 2; SELECT ramal_mirror('good', tenant_column => 'org')");
    let mapping = "SELECT label, tenant_column, skip, on_truncate, state FROM ramal.mirror_tables WHERE relation = 'good'::regclass";
    assert_eq!(m.pg.value(mapping), "Good|org|{Secret}|mirror|streaming");
    m.apply("SELECT ramal_mirror('good', label => '', tenant_column => '', skip => '{}')");
    assert_eq!(m.pg.value(mapping), "good|NULL|{}|mirror|streaming");
}

#[test]
fn a_table_that_others_inherit_from_says_that_their_rows_are_not_its_own() {
    let mut m = Mirror::unmapped(&format!(
        "{NOTES}; CREATE TABLE heir () INHERITS (note); INSERT INTO heir VALUES (2)"
    ));
    assert!(
        m.pg.rows("SELECT note FROM ramal_mirror_schema('public')")[1]
            .contains("only its own rows")
    );
    m.apply("SELECT ramal_mirror('note')");
    assert!(m.pg.notices().concat().contains("only its own rows"));
    assert!(m.pg.value("SELECT note FROM ramal.mirror_tables").contains("only its own rows"));
}

#[test]
fn only_waiting_is_granted_to_everyone() {
    let mut m = Mirror::of(NOTES);
    let role = m.db.role("user");
    let mut user = m.db.session_as(&role);
    user.run("SELECT ramal_wait()");
    for call in [
        "ramal_mirror('note')",
        "ramal_mirror_schema('public')",
        "ramal_mirror_edge('note', 'x', 'X')",
        "ramal_unmirror('note')",
        "ramal_cypher('RETURN 1')",
        "ramal_verify()",
        "ramal_resume()",
        "ramal_resync()",
        "* FROM ramal.mirror_mappings",
        "* FROM ramal.mirror_status",
        "current_setting('ramal.arcadedb_password')",
        "set_config('ramal.arcadedb_url', 'http://localhost', false)",
    ] {
        user.fails("42501", &format!("SELECT {call}"));
    }

    m.pg.run(&format!(
        "GRANT pg_monitor TO {role}; GRANT EXECUTE ON FUNCTION ramal_mirror, ramal_unmirror, ramal_cypher TO {role};
         CREATE SCHEMA own AUTHORIZATION {role}"
    ));
    // It must not matter what the caller puts ahead of pg_catalog.
    user.run(
        "SET search_path = own, public, pg_catalog; CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TEMP TABLE pg_class ();
         CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql AS 'SELECT now() + (1 / 0) * interval ''1 s'''",
    );
    user.fails("42501", "SELECT ramal_mirror('note')");
    user.fails("42501", "SELECT ramal_unmirror('note')");
    user.run("SELECT ramal_mirror('t', skip => '{n}'); ALTER TABLE t RENAME n TO m; INSERT INTO t VALUES (1, 2)");
    assert_eq!(
        user.json("SELECT ramal_cypher('MATCH (n:`own.t`) RETURN properties(n) AS p')"),
        json!({"p": {"id": 1}})
    );
    assert_eq!(
        user.value(
            "SELECT state, (SELECT count(*) FROM ramal.mirror_tables) FROM ramal.mirror_status"
        ),
        "streaming|2"
    );
    user.run("DROP TABLE t");
}

#[test]
fn waiting_inside_a_transaction_that_holds_a_copy_up_fails_at_once() {
    let cluster = crate::support::Cluster::new(&[]);
    let mut m = Mirror::on(&cluster, NOTES).mapped();
    m.pg.run("BEGIN; INSERT INTO note VALUES (2)");
    m.db.session().run("SELECT ramal_resync('note')");
    assert!(m.pg.fails("RM006", "SELECT ramal_wait('1 hour')").hint.contains("Commit"));
    m.apply("ROLLBACK");
    m.pg.run("SELECT ramal_resync(), ramal_wait()");
    assert!(m.pg.notices().concat().contains("not_committed"));
}

#[test]
fn mappings_survive_a_dump_and_a_template() {
    let mut m = Mirror::unmapped(
        "CREATE TABLE p (gone int, id int PRIMARY KEY, ssn text, name text); ALTER TABLE p DROP gone;
         CREATE TABLE c (id int PRIMARY KEY, p_id int REFERENCES p); INSERT INTO p VALUES (1, 's', 'n'); INSERT INTO c VALUES (1, 1)",
    );
    m.apply("SELECT ramal_mirror('p', skip => '{ssn}'), ramal_mirror('c', label => 'C'), ramal_mirror_edge('c', 'c_p_id_fkey', 'OF')");
    m.apply("ALTER TABLE p RENAME ssn TO hidden");
    let mut restored = Mirror::of_database(m.db.dump_and_restore());
    restored.wait_for_status("state", "streaming");
    restored.check();
    assert_eq!(
        restored.graph.value("MATCH (:C)-[:OF]->(p) RETURN properties(p)"),
        json!({"id": 1, "name": "n"})
    );

    // A worker is a connection, which a template must not have.
    let (server, name) = (m.db.server.clone(), m.db.name.clone());
    m.pg = server.session();
    let mut copy =
        Mirror::of_database(crate::support::Database::create(&server, &format!("TEMPLATE {name}")));
    copy.apply("INSERT INTO c VALUES (2, 1)");
    m.pg = m.db.session();
    m.apply("INSERT INTO c VALUES (3, 1)");
}
