//! An agent proposes through SQLAlchemy, a person decides, and the graph follows.

use std::process::Command;

use serde_json::json;

use crate::support::{Database, Graph, output};

const SCHEMA: &str = "
CREATE TABLE customer (id serial PRIMARY KEY, name text);
CREATE TABLE orders (id serial PRIMARY KEY, customer_id int REFERENCES customer, status text, total numeric);
INSERT INTO customer (name) VALUES ('Ada'), ('Bo');
INSERT INTO orders (customer_id, status, total) VALUES (1, 'open', 100), (1, 'draft', 7), (2, 'open', 50)";

const ORDERS: &str = "MATCH (o:orders)-[:CUSTOMER]->(c:customer) \
    RETURN c.name AS name, count(o) AS orders, toInteger(sum(o.total)) AS total ORDER BY name";

#[test]
fn a_confined_role_proposes_through_an_orm_and_a_reviewer_approves_and_reverts() {
    let db = Database::with(SCHEMA);
    let (agent, reviewer) = (db.role("agent"), db.role("reviewer"));
    let mut admin = db.session();
    admin.run(&format!(
        "GRANT ALL ON ALL TABLES IN SCHEMA public TO {agent}, {reviewer};
         GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {agent};
         GRANT EXECUTE ON FUNCTION ramal_approve, ramal_cypher TO {reviewer};
         SELECT ramal_confine('{agent}')"
    ));
    admin.run("SELECT ramal_mirror_schema('public')");
    admin.run("SELECT ramal_wait()");
    let graph = Graph::of(&db);
    let row = |name, orders, total| json!({"name": name, "orders": orders, "total": total});
    let (before, after) = (
        [row("Ada", 2, 107), row("Bo", 1, 50)],
        [row("Ada", 1, 90), row("Bo", 1, 50), row("Cy", 1, 5)],
    );

    let application = |query: &str| {
        let url = format!(
            "postgresql://{agent}:{}@127.0.0.1:{}/{}{query}",
            db.server.password, db.server.port, db.name
        );
        // Debian's Python, which has Debian's SQLAlchemy.
        let mut python = Command::new("/usr/bin/python3");
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/operations/orm.py")).arg(url);
        python
    };
    let on_main = application("").output().unwrap();
    assert!(
        String::from_utf8_lossy(&on_main.stderr).contains("InsufficientPrivilege"),
        "{on_main:?}"
    );
    db.session_as(&agent).run("SELECT ramal_begin('discount')");
    assert_eq!(output(&mut application("?options=-c%20ramal.branch%3Ddiscount")), "145\n");
    let digest =
        db.session_as(&agent).value("SELECT ramal_propose('discount', 'Ada is a regular')");

    let mut person = db.session_as(&reviewer);
    let shown = person.rows("SELECT ramal_show('discount')").join("\n");
    assert!(
        shown.contains("total: 100 → 90") && shown.contains("Cy") && !shown.contains("mistake"),
        "{shown}"
    );
    person.run("SELECT ramal_checkout('discount')");
    assert_eq!(
        person.json(&format!("SELECT jsonb_agg(r) FROM ramal_cypher('{ORDERS}') r")),
        json!(after)
    );
    person.run("SELECT ramal_checkout('main')");
    assert_eq!(graph.cypher(ORDERS), before);

    person.run(&format!("SELECT ramal_approve('discount', 'fine', expect => '{digest}')"));
    person.run("SELECT ramal_wait()");
    assert_eq!(graph.cypher(ORDERS), after);

    admin.run("SELECT ramal_merge(ramal_revert('discount'))");
    admin.run("SELECT ramal_wait()");
    assert_eq!(graph.cypher(ORDERS), before);
}
