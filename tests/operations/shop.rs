//! A database with branches in every state, to carry through a crash, a restore or an upgrade.

use crate::support::{Database, Server, Session};

const SCHEMA: &str = r#"
CREATE TYPE mood AS ENUM ('calm', 'keen');
CREATE SCHEMA "Sales";
CREATE TABLE customer (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, obsolete int, name text UNIQUE, mood mood, bio text);
CREATE TABLE "Sales".purchase (id int PRIMARY KEY, customer_id int REFERENCES customer ON DELETE CASCADE, total numeric)
    PARTITION BY RANGE (id);
CREATE TABLE "Sales".early PARTITION OF "Sales".purchase FOR VALUES FROM (0) TO (4);
CREATE TABLE "Sales".late PARTITION OF "Sales".purchase DEFAULT;
CREATE TABLE trail (who name, tenant text, total numeric);
CREATE FUNCTION leave_trail() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO trail VALUES (current_user, current_setting('app.tenant', true), NEW.total); RETURN NULL; END $$;
CREATE TRIGGER trail AFTER UPDATE ON "Sales".purchase FOR EACH ROW EXECUTE FUNCTION leave_trail();
INSERT INTO customer (name, mood) SELECT 'c' || i, 'calm' FROM generate_series(1, 6) i;
INSERT INTO "Sales".purchase SELECT i, i, i * 10 FROM generate_series(1, 6) i;
UPDATE customer SET bio = NULL WHERE id = 1;
GRANT ALL ON SCHEMA "Sales" TO PUBLIC;
GRANT ALL ON ALL TABLES IN SCHEMA public, "Sales" TO PUBLIC"#;

const ROWS: &str = r#"
SELECT id, name, mood, md5(bio) FROM customer ORDER BY id;
SELECT * FROM "Sales".purchase ORDER BY id;
SELECT * FROM trail ORDER BY total"#;

pub struct Shop {
    pub db: Database,
    pub clerk: String,
    described: Vec<String>,
}

impl Shop {
    pub fn open(server: &Server) -> Self {
        Self::open_in(server.database())
    }

    pub fn open_in(db: Database) -> Self {
        let clerk = db.role("clerk");
        let mut admin = db.session();
        admin.run(SCHEMA);
        admin.run(&format!("SELECT ramal_confine('{clerk}')"));
        admin.run("SELECT ramal_begin('landed'); UPDATE customer SET mood = 'keen' WHERE id = 6");
        admin.run("SELECT ramal_merge('landed')");

        let mut session = db.session_as(&clerk);
        for sql in [
            "SET app.tenant = 'north'",
            r#"SELECT ramal_begin('work', '{"ticket": 7}')"#,
            "INSERT INTO customer (name, mood, bio) SELECT 'new', 'keen', string_agg(md5(i::text), '') FROM generate_series(1, 999) i",
            "DELETE FROM customer WHERE id = 2",
            r#"UPDATE "Sales".purchase SET total = 1.50 WHERE id = 1"#,
            r#"UPDATE "Sales".purchase SET id = 30 WHERE id = 3"#,
            "SELECT ramal_begin('overtaken')",
            "UPDATE customer SET name = 'mine' WHERE id = 4",
            "SELECT ramal_begin('proposal')",
            "UPDATE customer SET name = 'reviewed' WHERE id = 5",
            "SELECT ramal_propose('proposal', 'please')",
        ] {
            session.run(sql);
        }
        admin.run("UPDATE customer SET name = 'theirs' WHERE id = 4");
        // A restore numbers the remaining columns anew.
        admin.run("ALTER TABLE customer DROP obsolete");
        Self { described: describe(&mut admin), clerk: clerk.name, db }
    }

    /// `db` holds the same branches, and they go on as they would have.
    pub fn check_carried_to(&self, db: &Database) {
        let mut admin = db.session();
        assert_eq!(describe(&mut admin), self.described);

        let mut clerk = db.try_connect(&self.clerk, "").unwrap();
        clerk.fails("42501", "DELETE FROM customer");
        clerk.run("SELECT ramal_begin('later')");
        assert_eq!(clerk.rows(ROWS), admin.rows(ROWS));
        clerk.run("SELECT ramal_checkout('work')");
        clerk.fails("23505", "UPDATE customer SET name = 'new' WHERE id = 1");
        assert_eq!(clerk.run("UPDATE customer SET mood = 'calm' WHERE name = 'new'"), 1);
        let expected = clerk.rows(ROWS);
        assert!(expected.contains(&format!("{}|north|1.50", self.clerk)), "{expected:?}");
        admin.run("SELECT ramal_merge('work')");
        assert_eq!(admin.rows(ROWS), expected);

        admin.fails("RM003", "SELECT ramal_merge('overtaken')");
        admin.run("SELECT ramal_approve(name, expect => digest) FROM ramal.branches WHERE name = 'proposal'");
        admin.run("SELECT ramal_merge(ramal_revert('landed'))");
        assert_eq!(
            admin.rows("SELECT name, mood FROM customer WHERE id IN (5, 6) ORDER BY id"),
            ["reviewed|calm", "c6|calm"]
        );
    }
}

fn describe(session: &mut Session) -> Vec<String> {
    let mut lines = session.rows(
        "SELECT name, status, owner, writes, metadata, digest FROM ramal.branches ORDER BY name",
    );
    assert_eq!(lines.len(), 4);
    lines.extend(session.rows(ROWS));
    for branch in ["work", "overtaken", "proposal"] {
        for function in ["ramal_diff", "ramal_log", "ramal_stale"] {
            lines.extend(session.rows(&format!("SELECT * FROM {function}('{branch}')")));
        }
        session.run(&format!("SELECT ramal_checkout('{branch}')"));
        // Rolled back, so that these reads make nothing stale.
        lines.extend(session.rows(&format!("BEGIN; {ROWS}; ROLLBACK")));
    }
    session.run("SELECT ramal_checkout('main')");
    lines
}
