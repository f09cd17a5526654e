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
fn a_policy_judges_each_row_whatever_its_plan() {
    let mut r = review(
        "CREATE TABLE member AS SELECT g AS id FROM generate_series(3, 2000) g UNION SELECT 1; GRANT SELECT ON member TO PUBLIC; ANALYZE member;
         ALTER TABLE customer ENABLE ROW LEVEL SECURITY;
         CREATE POLICY p ON customer USING (id IN (SELECT id FROM member) AND tableoid = 'customer'::regclass);
         CREATE FUNCTION touch() RETURNS void SECURITY DEFINER LANGUAGE sql AS 'UPDATE customer SET credit = 0';
         GRANT pg_read_all_data TO {reviewer}",
    );
    r.agent.run("SELECT touch(); SET enable_nestloop = off");
    assert_eq!(r.agent.rows("SELECT key->'id' FROM ramal_diff('b')"), ["1", "3"]);
    let twin = r.admin.value("SELECT 'ramal_store.' || prefix || '_twin' FROM ramal.storage");
    assert_eq!(r.reviewer.value(&format!("SELECT count(*) FROM {twin}")), "0");
}

#[test]
fn a_schema_that_is_closed_to_a_role_is_closed_in_diff_and_merge() {
    let mut r = review(
        "CREATE SCHEMA hr; CREATE TABLE hr.pay (id int PRIMARY KEY); GRANT USAGE ON SCHEMA hr TO {agent}; GRANT ALL ON hr.pay TO PUBLIC",
    );
    r.agent.run("INSERT INTO hr.pay VALUES (1); SELECT ramal_propose('b')");
    assert_eq!(r.reviewer.value("SELECT count(*) FROM ramal_diff('b')"), "0");
    r.admin.run(&format!("REVOKE USAGE ON SCHEMA hr FROM {}", r.roles[0]));
    assert_eq!(
        r.admin.fails("RM004", "SELECT ramal_approve('b')").detail_json()["error"]["sqlstate"],
        "42501"
    );
}

#[test]
fn a_reader_can_neither_waive_a_definers_checks_nor_lock_rows() {
    let mut r = review(
        "REVOKE UPDATE ON customer FROM PUBLIC;
         CREATE FUNCTION spend(int) RETURNS void SECURITY DEFINER LANGUAGE sql AS 'UPDATE customer SET credit = credit - $1 WHERE id = 1'",
    );
    r.reviewer.run("SELECT ramal_begin('r'); SELECT spend(1); SELECT ramal_checkout('main'); SELECT spend(100)");
    for call in ["merge('r', 'ignore')", "rebase('r', 'branch')"] {
        r.reviewer.fails("42501", &format!("SELECT ramal_{call}"));
    }
    r.reviewer.run("SELECT ramal_begin('reading'); TABLE customer");
    r.reviewer.run("BEGIN; SELECT ramal_merge('reading')");
    assert_eq!(r.admin.run("SELECT FROM customer FOR UPDATE NOWAIT"), 3);
}

#[test]
fn a_finished_branch_stays_its_owners_when_another_takes_the_name() {
    let mut r = review("");
    r.reviewer.run(&format!("SELECT ramal_begin('fix'); {WRITE}; SELECT ramal_merge('fix')"));
    r.agent.run("SELECT ramal_begin('fix')");
    r.reviewer.run("SELECT ramal_merge(ramal_revert('fix'))");
    assert_eq!(r.admin.value(CREDITS), "1:100 2:100 3:100");
}
