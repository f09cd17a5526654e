//! The main job on the Chinook sample database: branch, merge, and see it in the graph.
//!
//! The database's script is not part of this project. `RAMAL_CHINOOK` names it.

use serde_json::json;

use crate::support::{ArcadeDb, ArcadeEndpoint, Database, Graph, Session, skip};

const ROCK: &str = "MATCH (t:track)-[:GENRE]->(g:genre {name: 'Rock'}) WHERE t.unit_price > 1.2 RETURN count(t) AS n";

fn mirrored_chinook(arcadedb: &ArcadeEndpoint) -> Option<(Database, Graph)> {
    let Ok(path) = std::env::var("RAMAL_CHINOOK") else {
        skip("RAMAL_CHINOOK does not name Chinook's script for Postgres");
        return None;
    };
    let db = Database::with(&std::fs::read_to_string(path).unwrap());
    for (setting, value) in [("url", &arcadedb.url), ("password", &arcadedb.password)] {
        db.session()
            .run(&format!("ALTER DATABASE {} SET ramal.arcadedb_{setting} = '{value}'", db.name));
    }
    let mut session = db.session();
    assert_eq!(session.number("SELECT count(*) FROM ramal_mirror_schema('public')"), 11);
    session.run("SELECT ramal_wait()");
    let graph = Graph::at(arcadedb, &db.name);
    Some((db, graph))
}

/// The `a` and `b` of a graph query are the two columns of a SQL query.
fn assert_same_pairs(graph: &Graph, cypher: &str, session: &mut Session, sql: &str) -> usize {
    let text =
        |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut actual: Vec<_> = graph
        .cypher(cypher)
        .iter()
        .map(|row| format!("{}|{}", text(&row["a"]), text(&row["b"])))
        .collect();
    let mut expected = session.rows(sql);
    actual.sort();
    expected.sort();
    assert!(
        actual == expected,
        "{cypher} gives {} rows, and {sql} {}",
        actual.len(),
        expected.len()
    );
    expected.len()
}

#[test]
fn the_graph_has_every_row_and_every_foreign_key() {
    let Some((db, graph)) = mirrored_chinook(&ArcadeEndpoint::shared()) else { return };
    let session = &mut db.session();
    let tables = [
        ("album", "title"),
        ("artist", "name"),
        ("customer", "email"),
        ("employee", "last_name"),
        ("genre", "name"),
        ("invoice", "billing_city"),
        ("invoice_line", "quantity"),
        ("media_type", "name"),
        ("playlist", "name"),
        ("track", "name"),
    ];
    let vertices = tables.map(|(table, column)| {
        let cypher = format!("MATCH (n:{table}) RETURN n.{table}_id AS a, n.{column} AS b");
        assert_same_pairs(
            &graph,
            &cypher,
            session,
            &format!("SELECT {table}_id, {column} FROM {table}"),
        )
    });
    assert_eq!(vertices.iter().sum::<usize>(), 6892);

    let keys = session.outcome(
        "SELECT conrelid::regclass, attname, confrelid::regclass FROM pg_constraint
         JOIN pg_attribute ON (attrelid, attnum) = (conrelid, conkey[1])
         WHERE contype = 'f' AND connamespace = 'public'::regnamespace AND conrelid <> 'playlist_track'::regclass",
    );
    assert_eq!(keys.count, 9);
    for key in keys.lines() {
        let [child, column, parent] = key.split('|').collect::<Vec<_>>()[..] else {
            unreachable!()
        };
        let edge = column.trim_end_matches("_id").to_uppercase();
        let cypher = format!(
            "MATCH (c:{child})-[:{edge}]->(p:{parent}) RETURN c.{child}_id AS a, p.{parent}_id AS b"
        );
        assert_same_pairs(
            &graph,
            &cypher,
            session,
            &format!("SELECT {child}_id, {column} FROM {child} WHERE {column} IS NOT NULL"),
        );
    }
    let cypher = "MATCH (p:playlist)-[:PLAYLIST_TRACK]->(t:track) RETURN p.playlist_id AS a, t.track_id AS b";
    assert_eq!(
        assert_same_pairs(
            &graph,
            cypher,
            session,
            "SELECT playlist_id, track_id FROM playlist_track"
        ),
        8715
    );
}

#[test]
fn nobody_sees_a_branch_until_it_merges_and_then_the_graph_has_it() {
    let Some((db, graph)) = mirrored_chinook(&ArcadeEndpoint::shared()) else { return };
    let (mut session, mut other) = (db.session(), db.session());
    let repriced = "SELECT count(*) FROM track WHERE unit_price = 1.29";
    session.run("SELECT ramal_begin('reprice')");
    assert_eq!(session.run("UPDATE track SET unit_price = 1.29 WHERE genre_id = 1"), 1297);
    assert_eq!(session.run("SELECT * FROM ramal_diff('reprice')"), 1297);
    other.run("SELECT ramal_wait()");
    assert_eq!((other.number(repriced), graph.cypher(ROCK)), (0, vec![json!({"n": 0})]));

    assert!(
        session
            .value("SELECT * FROM ramal_merge('reprice')")
            .starts_with("reprice|merged|1297|1297|")
    );
    session.run("SELECT ramal_wait()");
    assert_eq!((other.number(repriced), graph.cypher(ROCK)), (1297, vec![json!({"n": 1297})]));
    let prices = session.rows("SELECT * FROM ramal_cypher('MATCH (t:track)-[:GENRE]->(g) RETURN g.name, avg(t.unit_price)')");
    assert_eq!(prices.len(), 25);
    assert!(
        prices.iter().any(
            |row| row.contains(r#""Rock""#) && (row.contains("1.29") || row.contains("1.2899"))
        ),
        "{prices:?}"
    );
}

#[test]
fn a_row_that_main_changed_makes_the_merge_stale() {
    let Some((db, _)) = mirrored_chinook(&ArcadeEndpoint::shared()) else { return };
    let (mut session, mut other) = (db.session(), db.session());
    session.run(
        "SELECT ramal_begin('reprice'); UPDATE track SET unit_price = 1.29 WHERE genre_id = 1",
    );
    other.run("UPDATE track SET unit_price = 0.49 WHERE track_id = 7");
    let detail = session.fails("RM003", "SELECT ramal_merge('reprice')").detail_json();
    assert_eq!((&detail["count"], &detail["rows"][0]["key"]), (&json!(1), &json!({"track_id": 7})));
    assert_eq!(other.number("SELECT count(*) FROM track WHERE unit_price = 1.29"), 0);
    assert_eq!(session.value("SELECT status, ramal_current() FROM ramal.branches"), "open|reprice");
}

#[test]
fn writes_go_on_while_arcadedb_is_down_and_the_graph_catches_up() {
    let arcadedb = ArcadeDb::new();
    let Some((db, graph)) = mirrored_chinook(&arcadedb) else { return };
    arcadedb.stop();
    let mut session = db.session();
    session.run("UPDATE track SET unit_price = 1.29 WHERE genre_id = 1");
    session.wait_for("SELECT state FROM ramal.mirror_status", "retrying");
    session.run("UPDATE track SET genre_id = 2 WHERE track_id = 1");
    arcadedb.start();
    crate::support::eventually("the graph to catch up", || {
        graph.cypher(ROCK) == [json!({"n": 1296})]
    });
    session.wait_for("SELECT state FROM ramal.mirror_status", "streaming");
}
