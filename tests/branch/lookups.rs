//! The short cuts that find one key, over indexes of many pages.

use crate::support::{Database, Session};

/// A primary key, and another unique index. `b` is wide, so that its indexes have many pages.
const KEYS: [(&str, &str); 3] = [("a", "a"), ("b", "b"), ("c, b", "c DESC, b")];

fn row(number: &str) -> String {
    format!("{number}, md5(({number})::text) || repeat('.', 200), ({number}) / 100")
}

/// Main has the multiples of 3 below 3,000. The branch has deleted half of them, and added the numbers after the rest.
fn table(db: &Database, key: &str, unique: &str) -> Session {
    let mut session = db.session();
    session.run(&format!(
        "CREATE TABLE t (a int, b text, c int, PRIMARY KEY ({key})); CREATE UNIQUE INDEX ON t ({unique});
         INSERT INTO t SELECT {} FROM generate_series(0, 2999, 3) g",
        row("g")
    ));
    session.run("SELECT ramal_begin('b'); DELETE FROM t WHERE a % 6 = 0");
    session.run(&format!("INSERT INTO t SELECT {} FROM generate_series(4, 2999, 6) g", row("g")));
    session
}

#[test]
fn each_key_is_found_and_taken_exactly_where_it_is() {
    for (key, unique) in KEYS {
        let db = Database::new();
        let mut session = table(&db, key, unique);
        session.run(&format!(
            "SET enable_seqscan = off; SET enable_bitmapscan = off;
             CREATE TEMP TABLE seen (g int, was_found bool, was_taken bool);
             DO $$ DECLARE was_found bool; BEGIN FOR g IN 0..2999 LOOP
                 PERFORM FROM t WHERE (a, b, c) = ({0});
                 was_found := FOUND;
                 BEGIN
                     INSERT INTO t VALUES ({0});
                     INSERT INTO seen VALUES (g, was_found, false);
                 EXCEPTION WHEN unique_violation THEN INSERT INTO seen VALUES (g, was_found, true);
                 END;
             END LOOP; END $$",
            row("g")
        ));
        let right = "SELECT count(*) FROM seen WHERE was_found = (g % 6 IN (3, 4)) AND was_taken = was_found";
        assert_eq!(session.number(right), 3000, "{key}");
        session.run("SELECT ramal_merge('b')");
        assert_eq!(session.value("SELECT count(*), count(DISTINCT a) FROM t"), "3000|3000");
    }
}

#[test]
fn a_cursor_on_one_key_turns_around() {
    let db = Database::new();
    let mut session = table(&db, "a", "b");
    session.run(
        "UPDATE t SET c = -1 WHERE a = 9; SET enable_seqscan = off; SET enable_bitmapscan = off",
    );
    for (key, found) in [(3, vec!["0"]), (4, vec!["0"]), (9, vec!["-1"]), (6, vec![])] {
        session
            .run(&format!("BEGIN; DECLARE one SCROLL CURSOR FOR SELECT c FROM t WHERE a = {key}"));
        for (fetch, has_row) in [
            ("NEXT", true),
            ("PRIOR", false),
            ("NEXT", true),
            ("NEXT", false),
            ("PRIOR", true),
            ("PRIOR", false),
            ("ALL", true),
        ] {
            let expected = if has_row { &found[..] } else { &[] };
            assert_eq!(
                session.rows(&format!("FETCH {fetch} FROM one")),
                expected,
                "{key}: {fetch}"
            );
        }
        session.run("COMMIT");
    }
}

#[test]
fn a_merge_finds_rows_whose_neighbours_have_other_keys() {
    let db = Database::with(
        "CREATE TABLE t (id int PRIMARY KEY, n int);
         INSERT INTO t SELECT g, 0 FROM generate_series(1, 2000) g ORDER BY g / 7 % 5, g",
    );
    let (mut main, mut branch) = (db.session(), db.session());
    branch.run("SELECT ramal_begin('b'); UPDATE t SET n = id WHERE id % 11 > 0");
    // Each leaves a dead version where the merge will look first.
    main.run("UPDATE t SET n = n WHERE id % 13 = 0; UPDATE t SET n = -1 WHERE id = 1003");
    assert_eq!(main.rows("SELECT key->>'id' FROM ramal_stale('b')"), ["1003"]);
    main.run("SELECT ramal_merge('b', 'ignore')");
    assert_eq!(
        main.number("SELECT count(*) FROM t WHERE n = CASE WHEN id % 11 > 0 THEN id ELSE 0 END"),
        2000
    );
}

#[test]
fn a_replay_follows_rows_that_are_written_again_and_again() {
    let db = Database::with(
        "CREATE TABLE t (id int PRIMARY KEY, n int, pad text); INSERT INTO t SELECT g, 0 FROM generate_series(1, 3) g",
    );
    let mut session = db.session();
    session.run("SELECT ramal_begin('b')");
    // Rows swap keys, and are deleted and made again, so that a key's last address often leads to another row or none.
    session.run(
        "DO $$ BEGIN FOR i IN 1..300 LOOP
             UPDATE t SET n = n * 3 % 1000 + i WHERE id = i % 3 + 1;
             UPDATE t SET pad = repeat('x', i) WHERE id = 1;
             IF i % 7 = 0 THEN UPDATE t SET id = 4 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 4; END IF;
             IF i % 50 = 1 THEN DELETE FROM t WHERE id = 3; INSERT INTO t VALUES (3, i); END IF;
         END LOOP; END $$",
    );
    let rows = "SELECT id, n, length(pad) FROM t ORDER BY id";
    let in_branch = session.rows(rows);
    assert_eq!(in_branch.len(), 3);
    for finish in ["SELECT ramal_rebase('b')", "SELECT ramal_merge('b')"] {
        session.run(finish);
        assert_eq!(session.rows(rows), in_branch, "{finish}");
    }
}

#[test]
fn an_old_snapshot_finds_its_own_row_beside_the_one_that_another_deleted() {
    let db =
        Database::with("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)");
    let (mut old, mut other) = (db.session(), db.session());
    for side in ["SELECT ramal_begin('b')", "SELECT ramal_checkout('main')"] {
        other.run(side);
        old.run(&format!("SELECT ramal_checkout('{}')", other.value("SELECT ramal_current()")));
        old.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; TABLE t");
        other.run("DELETE FROM t");
        old.run("INSERT INTO t VALUES (1, 1)");
        assert_eq!(old.rows("SELECT n FROM t WHERE id = 1 ORDER BY n"), ["0", "1"], "{side}");
        old.run("ROLLBACK");
    }
}
