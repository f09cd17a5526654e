//! What an ordinary role cannot do, through SQL alone.

use crate::review::review;
use crate::{CREDITS, status, trigger};

const WRITE: &str = "UPDATE customer SET credit = 1 WHERE id = 1";

#[test]
fn anothers_branch_does_not_exist() {
    let mut r = review("");
    r.agent.run(WRITE);
    let stranger = r.db.role("stranger");
    let mut session = r.db.session_as(&stranger);
    for state in ["SELECT", "SELECT ramal_propose('b')"] {
        r.agent.run(state);
        for call in [
            "checkout", "diff", "show", "log", "stale", "claim", "release", "merge", "discard",
            "fork", "rebase", "propose", "withdraw", "reject", "revert",
        ] {
            session.fails("RM001", &format!("SELECT ramal_{call}('b')"));
        }
        session.fails("RM001", &format!("SET ramal.branch = b; {CREDITS}"));
        assert_eq!(session.value("SELECT count(*) FROM ramal.branches"), "0");
    }
    for call in ["merge", "discard", "withdraw", "fork"] {
        r.reviewer.fails("RM001", &format!("SELECT ramal_{call}('b')"));
    }
    r.admin.run(&format!("GRANT {} TO {stranger}", r.roles[0]));
    assert_eq!(session.value(&format!("SET ramal.branch = b; {CREDITS}")), "1:1 2:100 3:100");
    r.admin.run(&format!("REVOKE {} FROM {stranger}", r.roles[0]));
    session.fails("RM001", CREDITS);
}

#[test]
fn hidden_rows_and_columns_show_nowhere() {
    let mut r = review(
        "ALTER TABLE customer ADD secret text DEFAULT 'MARKER'; REVOKE SELECT ON customer FROM PUBLIC;
         GRANT SELECT (id, name, credit) ON customer TO PUBLIC;
         CREATE TABLE card (number text PRIMARY KEY, customer_id int REFERENCES customer ON DELETE CASCADE, holder name);
         INSERT INTO card VALUES ('MARKER-1', 2, 'other'), ('mine', 2, '{agent}'); GRANT ALL ON card TO PUBLIC;
         CREATE TABLE holders AS SELECT '{agent}'::name AS who; GRANT SELECT ON holders TO PUBLIC;
         ALTER TABLE card ENABLE ROW LEVEL SECURITY;
         CREATE POLICY own ON card USING (EXISTS (SELECT FROM holders WHERE who = holder AND who = current_user));
         ALTER TABLE customer ADD CHECK (credit < 1000)",
    );
    r.agent.run("SET app.key = 'MARKER'; UPDATE customer SET credit = 1 WHERE id = 1; DELETE FROM customer WHERE id = 2; INSERT INTO customer (name) VALUES ('x')");
    r.admin.run("INSERT INTO card VALUES ('MARKER-2', 2, 'other'); UPDATE customer SET secret = 'MARKER!' WHERE id = 1");
    let mut seen: Vec<String> = ["diff", "log", "stale", "show"]
        .iter()
        .flat_map(|call| r.agent.rows(&format!("SELECT * FROM ramal_{call}('b')")))
        .collect();
    seen.push(r.agent.fails("RM003", "SELECT ramal_rebase('b')").to_string());
    r.admin.run(&format!(
        "SELECT ramal_confine('{}', false); ALTER TABLE customer ADD CHECK (credit > 1)",
        r.roles[0]
    ));
    seen.push(r.agent.fails("RM003", "SELECT ramal_merge('b')").to_string());
    seen.push(r.agent.fails("RM004", "SELECT ramal_merge('b', 'ignore')").to_string());
    r.admin.run("ALTER TABLE customer DROP CONSTRAINT customer_credit_check1");
    seen.push(r.agent.value("SELECT * FROM ramal_merge('b', 'ignore')"));
    let seen = seen.join("\n");
    assert!(seen.contains("mine") && seen.contains("1 row changed that you may not see"), "{seen}");
    assert!(!seen.contains("MARKER") && !seen.contains("secret") && !seen.contains("@x"), "{seen}");
    assert!(r.admin.rows("SELECT * FROM ramal_diff('b')").join("").contains("MARKER-2"));
}

#[test]
fn a_reviewer_who_cannot_see_everything_cannot_approve() {
    for hiding in [
        "REVOKE SELECT ON customer FROM PUBLIC; GRANT SELECT ON customer TO {agent}; GRANT SELECT (id, name) ON customer TO {reviewer}",
        "ALTER TABLE customer ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON customer USING (current_user = '{agent}' OR credit > 1)",
    ] {
        let mut r = review(hiding);
        r.agent.run(&format!("{WRITE}; SELECT ramal_propose('b')"));
        assert!(
            r.reviewer
                .fails("42501", "SELECT ramal_approve('b')")
                .message
                .contains("cannot see all")
        );
        assert_eq!(status(&mut r.reviewer, "b"), "proposed");
    }
}

#[test]
fn the_log_cannot_be_read_or_forged_even_by_a_tables_owner() {
    let mut r =
        review("ALTER TABLE customer OWNER TO {reviewer}; GRANT pg_write_all_data TO {reviewer}");
    r.agent.run(WRITE);
    let log = r.admin.value("SELECT 'ramal_store.' || prefix || '_log' FROM ramal.storage");
    r.admin.run("ANALYZE");
    for session in [&mut r.agent, &mut r.reviewer] {
        for sql in [
            "UPDATE ramal.log_statement SET actor = 'postgres'".to_owned(),
            "UPDATE ramal.branch SET status = 'open'".to_owned(),
            "DELETE FROM ramal.confined_role".to_owned(),
            "COPY ramal.passthrough FROM STDIN".to_owned(),
            "SELECT * FROM ramal.log_settings".to_owned(),
            format!("SELECT * FROM {log}"),
            format!("DELETE FROM {log}"),
        ] {
            session.fails("42501", &sql);
        }
        assert_eq!(
            session.value("SELECT count(*) FROM pg_stats WHERE schemaname LIKE 'ramal%'"),
            "0"
        );
    }
    for ddl in [
        format!("GRANT ALL ON {log} TO PUBLIC"),
        format!("ALTER TABLE {log} ALTER credit TYPE int USING 0"),
        format!("TRUNCATE {log}"),
        "TRUNCATE ramal.confined_role".to_owned(),
    ] {
        r.reviewer.fails("42501", &ddl);
    }
}

#[test]
fn default_privileges_do_not_reach_ramals_objects() {
    let db = crate::support::Database::create(&crate::support::Server::shared(), "");
    let role = db.role("app");
    let grants = ["TABLES", "FUNCTIONS", "SCHEMAS", "SEQUENCES"]
        .map(|kind| format!("ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {role};"));
    db.session().run(&format!("{} CREATE EXTENSION ramal", grants.join("")));
    let mut session = db.session_as(&role);
    for sql in [
        "TABLE ramal.log_settings",
        "SELECT ramal_approve('b')",
        "SELECT ramal_prune('1 s')",
        "CREATE TABLE ramal_store.t ()",
        "SELECT nextval('ramal.branch_id')",
    ] {
        session.fails("42501", sql);
    }
    session.run("SELECT ramal_begin(); TABLE ramal.branches");
}

#[test]
fn no_one_approves_their_own_proposal() {
    let mut r = review("GRANT {reviewer} TO {agent}");
    r.reviewer.run(&format!("SELECT ramal_begin('own'); {WRITE}; SELECT ramal_propose('own')"));
    assert!(r.reviewer.fails("42501", "SELECT ramal_approve('own')").message.contains("proposer"));
    r.admin.run(&format!("SELECT ramal_confine('{}', false)", r.roles[0]));
    r.agent.run(&format!("{WRITE}; SELECT ramal_propose('b'); SET ROLE {}", r.roles[1]));
    assert!(r.agent.fails("42501", "SELECT ramal_approve('b')").message.contains("proposer"));
}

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
         CREATE FUNCTION own.json(own.mood) RETURNS json LANGUAGE sql AS 'SELECT to_json(own.probe(1))';
         CREATE CAST (own.mood AS json) WITH FUNCTION own.json;
         CREATE TABLE own.t (id int PRIMARY KEY, mood own.mood); CREATE UNIQUE INDEX ON own.t ((own.probe(id) + own.probe(1)));
         GRANT ALL ON own.t TO PUBLIC; RESET ROLE",
    );
    r.agent.run("INSERT INTO own.t VALUES (1, 'ok')");
    assert_eq!(r.admin.value("SELECT count(*) FROM ramal.twin_index"), "1");
    r.admin.run("SELECT ramal_diff('b'); SELECT ramal_stale('b'); SELECT ramal_fork('b', enter => false); SELECT ramal_rebase('b'); SELECT ramal_merge('b')");
}

#[test]
fn a_confined_role_cannot_write_main() {
    let mut r = review(&format!(
        "CREATE FUNCTION pay() RETURNS void SECURITY DEFINER LANGUAGE sql AS '{WRITE}';
         CREATE FUNCTION sneak() RETURNS void SECURITY DEFINER SET ramal.branch = main LANGUAGE sql AS '{WRITE}';
         CREATE ROLE {{agent}}_x; GRANT {{agent}}_x TO {{agent}}; GRANT CREATE ON SCHEMA public TO PUBLIC;
         GRANT EXECUTE ON FUNCTION ramal_confine, ramal_passthrough TO {{agent}}; {}",
        trigger("note", "AFTER UPDATE", "customer", "INSERT INTO audit (what) VALUES ('x'); RETURN NULL;")
    ));
    r.agent.run("SELECT pay()");
    for sql in ["SELECT sneak()", "SELECT ramal_merge('b')"] {
        r.agent.fails("42501", sql);
    }
    r.agent.run("SELECT ramal_checkout('main'); CREATE TEMP TABLE notes AS SELECT * FROM customer; DELETE FROM notes");
    for role in ["NONE".to_owned(), format!("{}_x", r.roles[0])] {
        r.agent.run(&format!("SET ROLE {role}"));
        for sql in [
            WRITE,
            "SELECT pay()",
            "WITH gone AS (DELETE FROM orders) SELECT",
            "SELECT FROM customer FOR KEY SHARE",
            "COPY customer FROM STDIN",
            "EXPLAIN ANALYZE DELETE FROM orders",
            "EXPLAIN ANALYZE CREATE TABLE t AS SELECT",
            "TRUNCATE orders",
            "LOCK customer",
            "CREATE TABLE t ()",
            "ALTER ROLE current_user SET work_mem = '1GB'",
            "SELECT setval('customer_id_seq', 1)",
            "SELECT lo_create(0)",
            "SELECT ramal_confine(current_user::regrole, false)",
            "SELECT ramal_passthrough('customer')",
        ] {
            r.agent.fails("42501", sql);
        }
    }
    r.admin.fails("42501", &format!("SET ROLE {}; {WRITE}", r.roles[0]));
    assert_eq!(r.admin.value(CREDITS), "1:100 2:100 3:100");
    r.agent.run("RESET ROLE; SELECT ramal_propose('b')");
    r.reviewer.run("SELECT ramal_approve('b')");
    assert_eq!(
        r.admin.value(&format!("SELECT ({CREDITS}), count(*) FROM audit")),
        "1:1 2:100 3:100|1"
    );
    r.admin.run(&format!("DROP ROLE {}_x", r.roles[0]));
}

#[test]
fn a_role_with_a_way_out_cannot_be_confined() {
    let mut r = review("");
    assert!(
        r.admin.fails("22023", "SELECT ramal_confine('postgres')").message.contains("superuser")
    );
    for call in ["confine('postgres')", "passthrough('audit')", "prune('1 s')", "approve('b')"] {
        r.agent.fails("42501", &format!("SELECT ramal_{call}"));
    }
    r.admin.run("CREATE EXTENSION dblink");
    assert!(
        r.admin
            .fails("22023", &format!("SELECT ramal_confine('{}')", r.roles[1]))
            .message
            .contains("dblink")
    );
    assert!(
        r.agent
            .fails("42501", "SELECT dblink_exec('unused', 'SELECT')")
            .message
            .contains("confined")
    );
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
