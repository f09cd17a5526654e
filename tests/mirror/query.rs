//! `ramal_cypher`, on main and in a branch.

use std::time::Duration;

use serde_json::{Value, json};

use crate::fixture::{Mirror, NOTES, TOASTED};
use crate::support::{ProxyFault, scratch_directory};

const TEAMS: &str = "
    CREATE TABLE team (id int PRIMARY KEY, name text, body text);
    CREATE TABLE member (id int PRIMARY KEY, team_id int REFERENCES team ON UPDATE CASCADE ON DELETE CASCADE);
    CREATE TABLE knows (a int REFERENCES member ON DELETE CASCADE, b int REFERENCES member ON DELETE CASCADE, PRIMARY KEY (a, b));
    CREATE TABLE unmirrored (id int);
    INSERT INTO team VALUES (1, 'red'), (2, 'blue'); INSERT INTO member VALUES (1, 1), (2, 1), (3, 2);
    INSERT INTO knows VALUES (1, 2), (1, 3)";

/// Every vertex and edge.
const EVERYTHING: &str = "
    SELECT r FROM ramal_cypher('MATCH (a) WHERE NOT a:RamalCheckpoint OPTIONAL MATCH (a)-[e]->(b)
        RETURN labels(a) AS l, properties(a) AS a, type(e) AS e, properties(e) AS p, b.id AS b') r ORDER BY r::text";

fn ask(m: &mut Mirror, query: &str) -> Value {
    m.pg.json(&format!("SELECT coalesce(jsonb_agg(r), '[]') FROM ramal_cypher($q${query}$q$) r"))
}

#[test]
fn a_query_sees_what_was_committed_and_takes_parameters() {
    let mut m = Mirror::of(NOTES);
    m.pg.run("SET synchronous_commit = off");
    for id in 2..30 {
        m.pg.run(&format!("INSERT INTO note VALUES ({id})"));
        assert_eq!(ask(&mut m, "MATCH (n:note) RETURN count(n) AS n"), json!([{"n": id}]));
    }
    let with_parameters = r#"SELECT ramal_cypher('RETURN $big AS big, $text AS text', '{"big": 9007199254740993, "text": "'' `"}')"#;
    assert_eq!(m.pg.json(with_parameters), json!({"big": 9007199254740993_u64, "text": "' `"}));
    m.pg.fails("22023", "SELECT ramal_cypher('RETURN 1', '[1]')");
    assert!(
        m.pg.fails("22023", "SELECT ramal_cypher('MATCH (n RETURN n')")
            .detail
            .contains("at line 1, column")
    );
    m.pg.run("BEGIN READ ONLY; SELECT ramal_cypher('RETURN 1'), ramal_wait(); COMMIT");
}

#[test]
fn explain_returns_the_plan() {
    let mut m = Mirror::of(NOTES);
    for place in ["SELECT", "SELECT ramal_begin(); INSERT INTO note VALUES (2)"] {
        m.pg.run(place);
        let rows = ask(&mut m, "/* why? */ explain\nMATCH (n:note {id: 1}) RETURN n");
        assert!(rows[0]["plan"].as_str().is_some_and(|plan| plan.contains("note[id]")), "{rows}");
        assert_eq!(ask(&mut m, "PROFILE MATCH (n:note {id: 9}) RETURN n"), json!([]));
    }
}

#[test]
fn explain_runs_nothing_even_as_root() {
    // With nothing mirrored there is no token, so the account itself is used.
    let mut m = Mirror::unmapped(NOTES);
    m.graph.create();
    m.graph.cypher("CREATE (:kept {id: 1})");
    m.graph.cypher("CREATE INDEX known FOR (n:kept) ON (n.id)");
    let types = || m.graph.sql("SELECT name, records, properties, indexes FROM schema:types");
    let before = types();
    for statement in [
        "CREATE (:other)-[:EDGE]->(:kept)",
        "MERGE (:other {id: 1})",
        "MATCH (n) DETACH DELETE n",
        "PROFILE MATCH (n) DETACH DELETE n",
        "MATCH (n) CALL { WITH n DELETE n } IN TRANSACTIONS",
        "CREATE (:other) RETURN 1 AS one UNION CREATE (:kept) RETURN 1 AS one",
        "CALL merge.node(['kept'], {id: 5}, {}, {})",
        "CREATE INDEX FOR (n:kept) ON (n.body)",
        "CREATE CONSTRAINT FOR (n:kept) REQUIRE n.name IS UNIQUE",
        "DROP INDEX known",
    ] {
        for gap in [" ", "\n"] {
            let outcome =
                m.pg.try_run(&format!("SELECT ramal_cypher($q$EXPLAIN{gap}{statement}$q$)"));
            assert_eq!(types(), before, "{statement}: {outcome:?}");
        }
    }
}

#[test]
fn a_query_cannot_write_or_read_files_or_urls() {
    let mut m = Mirror::of(NOTES);
    let file = scratch_directory().join("private.csv");
    std::fs::write(&file, "a,b\n").unwrap();
    let (file, url) =
        (format!("file://{}", file.display()), format!("{}/api/v1/ready", m.graph.endpoint.url));
    for in_branch in [false, true] {
        if in_branch {
            m.pg.run("SELECT ramal_begin(); INSERT INTO note VALUES (2)");
        }
        for query in [
            "CREATE (:note {id: 5})",
            "MATCH (n) DETACH DELETE n",
            "MATCH (n:note) CALL { WITH n SET n.body = 'x' } RETURN n",
            "CALL merge.node(['note'], {id: 5}, {}, {})",
            "CREATE INDEX FOR (n:note) ON (n.body)",
            "COMMIT",
            "PROFILE CREATE (:note {id: 5})",
            "CALL { CREATE (:note {id: 5}) } IN TRANSACTIONS",
            &format!("LOAD CSV FROM '{file}' AS line RETURN line"),
            &format!("load /* */ csv FROM '{url}' AS line RETURN line"),
            &format!(
                "CALL do.when(true, \"LOAD CSV FROM '{file}' AS line RETURN line\", '', {{}})"
            ),
        ] {
            m.pg.fails("42501", &format!("SELECT ramal_cypher($q${query}$q$)"));
        }
    }
    m.apply("SELECT ramal_checkout('main')");
    // Not even for root, should a query get past ramal's own check.
    for source in [file, url] {
        let refusal = m
            .graph
            .try_cypher(&format!("LOAD CSV FROM '{source}' AS line RETURN line"))
            .unwrap_err();
        assert!(refusal.contains("are disabled"), "{refusal}");
    }
}

#[test]
fn a_query_uses_a_token_and_not_the_account() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    proxy.once_on("Bearer at-", ProxyFault::Status(503));
    m.pg.fails("08006", "SELECT ramal_cypher('RETURN 1')");
    assert_eq!(ask(&mut m, "RETURN 1 AS one"), json!([{"one": 1}]));
}

#[test]
fn a_result_is_whole_or_an_error() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    assert_eq!(
        m.pg.number("SELECT count(*) FROM ramal_cypher('UNWIND range(1, 25000) AS i RETURN i')"),
        25_000
    );
    m.pg.fails("54000", "SELECT ramal_cypher('UNWIND range(1, 1000001) AS i RETURN i')");
    proxy.once_on("RETURN 7", ProxyFault::Rewrite("\"truncated\":false", "\"truncated\":true"));
    m.pg.fails("54000", "SELECT ramal_cypher('RETURN 7')");
    proxy.once_on("RETURN 7", ProxyFault::CutReply);
    m.pg.fails("08006", "SELECT ramal_cypher('RETURN 7')");
}

#[test]
fn a_query_and_a_wait_can_be_cancelled() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    proxy.always(ProxyFault::Hang);
    m.pg.run("SET statement_timeout = 200");
    for call in ["ramal_cypher('RETURN 1')", "ramal_wait()", "ramal_verify()"] {
        m.pg.fails("57014", &format!("SELECT {call}"));
    }
    proxy.clear();
    m.pg.run("RESET statement_timeout");
    assert_eq!(ask(&mut m, "RETURN 2 AS two"), json!([{"two": 2}]));
}

#[test]
fn in_a_branch_a_query_sees_the_graph_as_it_will_be_after_the_merge() {
    let mut m = Mirror::of(TEAMS);
    m.apply(&format!("UPDATE team SET body = {TOASTED}"));
    let before = m.pg.rows(EVERYTHING);
    m.pg.run("SELECT ramal_begin('plan', track_reads => false)");
    assert_eq!(m.pg.rows(EVERYTHING), before);
    m.pg.run(
        "UPDATE team SET id = 5, name = 'green' WHERE id = 1; INSERT INTO member VALUES (4, 5); DELETE FROM team WHERE id = 2;
         INSERT INTO knows VALUES (4, 1); INSERT INTO unmirrored VALUES (1)",
    );
    let mut main = m.db.session();
    main.run("INSERT INTO team VALUES (9, 'meanwhile')");
    m.pg.run("BEGIN; UPDATE member SET team_id = 9 WHERE id = 2");
    let preview = m.pg.rows(EVERYTHING);
    m.pg.run("COMMIT");
    let friends = "MATCH (t:team)<-[:TEAM]-(:member {id: 4})-[:KNOWS*2]->()-[:TEAM]->(u) RETURN t.name AS t, u.name AS u";
    assert_eq!(ask(&mut m, friends), json!([{"t": "green", "u": "meanwhile"}]));

    assert_eq!(main.rows(EVERYTHING).len(), before.len() + 1);
    assert_eq!(m.differences(), [""; 0]);
    m.apply("SELECT ramal_merge('plan')");
    assert_eq!(m.pg.rows(EVERYTHING), preview);
}

#[test]
fn in_a_branch_a_key_that_is_spelled_anew_is_one_vertex() {
    let mut m = Mirror::of(
        "CREATE EXTENSION citext; CREATE TABLE t (id citext PRIMARY KEY); INSERT INTO t VALUES ('abc')",
    );
    m.pg.run("SELECT ramal_begin(); UPDATE t SET id = 'ABC'");
    assert_eq!(ask(&mut m, "MATCH (n:t) RETURN n.id AS id"), json!([{"id": "ABC"}]));
}

#[test]
fn a_branch_commits_nothing_even_if_its_session_expires() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    m.pg.run("SELECT ramal_begin(); INSERT INTO note SELECT generate_series(2, 9000)");
    let count = "MATCH (n:note) RETURN count(n) AS n";
    assert_eq!(ask(&mut m, count), json!([{"n": 9000}]));
    let commits = proxy.requests("/commit/");
    // Between two parts of the changes, and between the changes and the query. ArcadeDB looks every five seconds.
    std::thread::scope(|scope| {
        for (text, query) in
            [("[9000]", count), ("AS late", "MATCH (n:note) RETURN count(n) AS late")]
        {
            let (mut session, injected) = (m.db.session(), proxy.injected());
            session
                .run(&format!("SELECT ramal_checkout('{}')", m.pg.value("SELECT ramal_current()")));
            proxy.once_on(text, ProxyFault::Delay(Duration::from_secs(16)));
            scope.spawn(move || session.fails("08006", &format!("SELECT ramal_cypher('{query}')")));
            proxy.wait_past(injected);
        }
    });
    assert_eq!((m.notes(), proxy.requests("/commit/")), (json!([1]), commits));
}

#[test]
fn in_a_branch_the_mirror_cannot_be_changed() {
    let mut m = Mirror::of(NOTES);
    m.pg.run("SELECT ramal_begin('b')");
    for call in [
        "mirror('note')",
        "mirror_schema('public')",
        "mirror_edge('note', 'k', 'K')",
        "unmirror('note')",
        "verify()",
        "resync()",
    ] {
        m.pg.fails("0A000", &format!("SELECT ramal_{call}"));
    }
    m.pg.run("SELECT ramal_wait(), * FROM ramal.mirror_status, ramal.mirror_tables; CREATE TEMP TABLE t (a int); ALTER TABLE t RENAME a TO b; DROP TABLE t");
    // The worker stays on main, whatever the database says.
    m.pg.run("INSERT INTO note VALUES (2); SELECT ramal_checkout('main')");
    m.set("ramal.branch", "b");
    m.pg.run("SELECT ramal_resync()");
    m.wait();
    assert_eq!(m.notes(), json!([1]));
}
