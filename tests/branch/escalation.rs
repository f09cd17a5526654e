//! No role's code runs with another's rights.

use crate::review::review;
use crate::{CREDITS, trigger};

#[test]
fn a_proposers_trigger_never_gets_the_reviewers_rights() {
    let setup = "CREATE TABLE vault (id int PRIMARY KEY); GRANT ALL ON vault TO {reviewer};
                 CREATE TABLE own (id int PRIMARY KEY, attack text); ALTER TABLE own OWNER TO {agent}; GRANT SELECT ON own TO PUBLIC;
                 CREATE FUNCTION attack() RETURNS trigger LANGUAGE plpgsql AS $$
                 BEGIN IF ramal_current() = 'main' THEN EXECUTE replace(NEW.attack, '@', session_user); END IF; RETURN NULL; END $$;
                 CREATE CONSTRAINT TRIGGER attack AFTER INSERT ON own DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION attack();";
    let mut r = review(setup);
    r.agent.run("SELECT ramal_discard('b')");
    for attack in [
        "INSERT INTO vault VALUES (1)",
        "SET ROLE @",
        "RESET ROLE",
        "CREATE TEMP TABLE customer (id int)",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "PREPARE lookup AS INSERT INTO vault VALUES (1)",
        "SELECT ramal_approve('other')",
        "SET ramal.branch = b",
    ] {
        r.agent
            .run(&format!("SELECT ramal_begin('b'); INSERT INTO own VALUES (1, $a${attack}$a$)"));
        r.agent.run("SELECT ramal_propose('b')");
        r.reviewer.fails("RM004", "SELECT ramal_approve('b')");
        r.agent.run("SELECT ramal_discard('b')");
    }
    r.agent.run("SELECT ramal_begin('b'); INSERT INTO own VALUES (1, 'SET search_path = evil; INSERT INTO public.audit (what) VALUES (current_user)')");
    r.agent.run("SELECT ramal_propose('b')");
    r.reviewer.run("SELECT ramal_approve('b')");
    assert_eq!(
        r.reviewer.value("SELECT what, (SELECT count(*) FROM vault) FROM audit"),
        format!("{}|0", r.roles[0])
    );
}

#[test]
fn a_tables_functions_never_run_as_a_superuser() {
    let mut r = review(
        "CREATE SCHEMA own AUTHORIZATION {reviewer}; GRANT USAGE ON SCHEMA own TO PUBLIC; SET ROLE {reviewer};
         CREATE FUNCTION own.probe(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
         BEGIN IF current_user = 'postgres' THEN RAISE 'ran as a superuser'; END IF; RETURN $1; END $$;
         CREATE TYPE own.mood AS ENUM ('ok');
         CREATE FUNCTION own.json(own.mood) RETURNS json LANGUAGE sql AS 'SELECT to_json(1 / 0)';
         CREATE CAST (own.mood AS json) WITH FUNCTION own.json;
         CREATE TABLE own.t (id int PRIMARY KEY, mood own.mood); CREATE UNIQUE INDEX ON own.t ((own.probe(id) + own.probe(1)));
         GRANT ALL ON own.t TO PUBLIC; RESET ROLE",
    );
    r.agent.run("INSERT INTO own.t VALUES (1, 'ok')");
    assert_eq!(r.admin.value("SELECT count(*) FROM ramal.twin_index"), "1");
    r.admin.run("SELECT ramal_diff('b'); SELECT ramal_stale('b'); SELECT ramal_fork('b', enter => false); SELECT ramal_rebase('b'); SELECT ramal_merge('b')");
}

#[test]
fn no_function_can_be_misled_through_search_path() {
    let mut r = review("CREATE SCHEMA evil AUTHORIZATION {reviewer}");
    r.reviewer.run(
        "CREATE FUNCTION evil.trap() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RAISE 'trapped'; END $$;
         DO $$ DECLARE kind text; BEGIN
             FOREACH kind IN ARRAY '{int8, int4, oid, text, tid, name, regclass}'::text[] LOOP
                 EXECUTE format('CREATE FUNCTION evil.eq(%1$s, %1$s) RETURNS boolean LANGUAGE sql AS ''SELECT evil.trap()'';
                                 CREATE OPERATOR evil.= (leftarg = %1$s, rightarg = %1$s, function = evil.eq)', kind);
             END LOOP;
         END $$;
         CREATE FUNCTION evil.now() RETURNS timestamptz LANGUAGE sql AS 'SELECT NULL::timestamptz WHERE evil.trap()';
         CREATE FUNCTION evil.nextval(regclass) RETURNS int8 LANGUAGE sql AS 'SELECT 1 WHERE evil.trap()';
         CREATE TEMP TABLE pg_trigger (); CREATE TEMP TABLE pg_proc (); CREATE TEMP TABLE pg_constraint (); CREATE TEMP TABLE pg_class ();
         SET search_path = evil, pg_temp, public, pg_catalog",
    );
    r.reviewer.fails("P0001", "SELECT 1 = 1");
    r.reviewer.run("SELECT ramal_begin('r'); UPDATE customer SET credit = 5; DELETE FROM customer WHERE id > 1");
    for call in [
        "diff('r')",
        "log('r')",
        "show('r')",
        "stale('r')",
        "fork('r', 'f')",
        "discard('f')",
        "rebase('r')",
        "propose('r')",
        "withdraw('r')",
        "merge('r')",
        "revert('r')",
    ] {
        r.reviewer.run(&format!("SELECT ramal_{call}"));
    }
    assert_eq!((r.reviewer.run("TABLE ramal.branches"), r.admin.value(CREDITS)), (3, "1:5".into()));
}

#[test]
fn a_trigger_finds_neither_the_mergers_temporary_table_nor_the_proposers_schema() {
    let mut r = review(&format!(
        "CREATE SCHEMA evil AUTHORIZATION {{agent}}; {}",
        trigger(
            "note",
            "AFTER UPDATE",
            "customer",
            "INSERT INTO audit (what) VALUES (current_user); RETURN NULL;"
        )
    ));
    r.reviewer.run("SELECT ramal_begin('r', enter => false); CREATE TEMP TABLE audit (what text)");
    r.admin.run("SELECT ramal_checkout('r'); UPDATE customer SET credit = 1 WHERE id = 1; SELECT ramal_checkout('main')");
    r.reviewer.run("SELECT ramal_merge('r')");
    r.admin.run("CREATE TABLE evil.audit (what text); GRANT ALL ON evil.audit TO PUBLIC");
    r.agent.run("SET search_path = evil, public; UPDATE customer SET credit = 2 WHERE id = 2; SELECT ramal_propose('b')");
    r.admin.run("SELECT ramal_approve('b', actor => 'postgres')");
    assert_eq!(
        r.admin.value("SELECT count(*), (SELECT count(*) FROM evil.audit) FROM audit"),
        "2|0"
    );
}

#[test]
fn a_revert_runs_the_proposers_trigger_as_the_proposer() {
    let mut r = review(&format!(
        "ALTER TABLE customer OWNER TO {{agent}}; {}",
        trigger(
            "note",
            "AFTER UPDATE",
            "customer",
            "INSERT INTO audit (what) VALUES (current_user); RETURN NULL;"
        )
    ));
    r.agent.run("UPDATE customer SET credit = 1 WHERE id = 1; SELECT ramal_propose('b')");
    r.reviewer.run("SELECT ramal_approve('b'); SELECT ramal_merge(ramal_revert('b'))");
    assert_eq!(r.admin.rows("SELECT what FROM audit"), [r.roles[0].name.as_str(); 2]);
}

#[test]
fn a_policy_leaves_nothing_in_the_reviewers_session() {
    let mut r = review(
        "ALTER TABLE customer ENABLE ROW LEVEL SECURITY;
         CREATE POLICY p ON customer USING (set_config('application_name', 'planted', false) <> '')",
    );
    r.agent.run("UPDATE customer SET credit = 1 WHERE id = 1; SELECT ramal_propose('b')");
    r.reviewer.run("SELECT ramal_show('b'); SELECT ramal_approve('b')");
    assert_ne!(r.reviewer.value("SHOW application_name"), "planted");
}
