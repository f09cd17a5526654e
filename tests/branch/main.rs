//! Branches, merges and reviews, through real sessions.

#[path = "../support/mod.rs"]
mod support;

mod cascades;
mod claim;
mod cleanup;
mod created;
mod escalation;
mod fork;
mod guards;
mod leaving;
mod limits;
mod log;
mod lookups;
mod maintenance;
mod migrations;
mod reads;
mod rebase;
mod refusals;
mod remembered;
mod replay;
mod revert;
mod review;
mod rights;
mod savepoints;
mod scans;
mod sessions;
mod settings;
mod stale;
mod storage;
mod triggers;

use support::{Database, Session};

/// Three customers, of which the first two have an order each; and an empty audit trail.
const SHOP: &str = "
    CREATE TABLE customer (id serial PRIMARY KEY, name text NOT NULL, email text UNIQUE, credit int DEFAULT 100);
    CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        customer_id int REFERENCES customer ON DELETE CASCADE ON UPDATE CASCADE, total int);
    CREATE TABLE audit (id serial PRIMARY KEY, what text);
    INSERT INTO customer (name, email) VALUES ('Ada', 'ada@x'), ('Bo', 'bo@x'), ('Cy', 'cy@x');
    INSERT INTO orders (customer_id, total) VALUES (1, 10), (2, 20);
    GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC;
    GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO PUBLIC;";

const CREDITS: &str = "SELECT string_agg(id || ':' || credit, ' ' ORDER BY id) FROM customer";

/// The shop with `more` set up in it, a session on main, and one in the new branch `b`.
fn shop(more: &str) -> (Database, Session, Session) {
    let db = Database::with(&format!("{SHOP}{more}"));
    let (main, mut branch) = (db.session(), db.session());
    branch.run("SELECT ramal_begin('b')");
    (db, main, branch)
}

fn status(session: &mut Session, branch: &str) -> String {
    session.value(&format!(
        "SELECT status FROM ramal.branches WHERE name = '{branch}' ORDER BY created_at DESC LIMIT 1"
    ))
}

/// The rows of customer's twin, shadows, reads and log.
fn stored(session: &mut Session) -> String {
    let prefix =
        session.value("SELECT prefix FROM ramal.storage WHERE relation = 'customer'::regclass");
    let counts = ["twin", "shadows", "reads", "log"]
        .map(|store| format!("(SELECT count(*) FROM ramal_store.{prefix}_{store})"));
    session.value(&format!("SELECT {}", counts.join(", ")))
}

fn stale_rows(session: &mut Session) -> Vec<String> {
    session.rows(
        "SELECT relation, key, reason, touched FROM ramal_stale('b') ORDER BY relation::text, key",
    )
}

/// A row trigger on `table` whose function has this PL/pgSQL body.
fn trigger(name: &str, when: &str, table: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body} END $$;
         CREATE TRIGGER {name} {when} ON {table} FOR EACH ROW EXECUTE FUNCTION {name}();"
    )
}
