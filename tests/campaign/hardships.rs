//! Conditions that need a set-up of their own.

use crate::oracle;
use crate::support::{Cluster, Database, Graph, Session, output, skip};

fn bank(db: Database) -> (Session, Database) {
    let mut session = db.session();
    session.run(include_str!("bank.sql"));
    (session, db)
}

/// The transfers that this session sees, and the accounts that do not match them.
fn state(session: &mut Session) -> String {
    session.value("SELECT (SELECT count(*) FROM transfer), count(*) FROM unbalanced")
}

/// A limit on the size of files stands in for a full disk, as it needs no mount.
#[test]
fn a_merge_that_runs_out_of_disk_writes_nothing_and_can_be_repeated() {
    let cluster = Cluster::new(&[]);
    let (mut session, db) = bank(cluster.database());
    session.run("CREATE TABLE archive (id int PRIMARY KEY, page char(1900)); INSERT INTO archive SELECT generate_series(1, 9000), ''");
    session.run("SELECT ramal_begin('b'); SELECT pay(1, 1, 2); INSERT INTO archive SELECT generate_series(-500, -1), ''");
    let size = session.number("SELECT pg_relation_size('archive')");
    assert!(size > 16 << 20, "a segment of WAL must still fit");
    let pid = session.pid;
    let limit = |bytes: &str| {
        output(
            cluster
                .as_owner("prlimit")
                .arg(format!("--pid={pid}"))
                .arg(format!("--fsize={bytes}:")),
        )
    };

    limit(&(size + 10 * 8192).to_string());
    let error = session.error("SELECT ramal_merge('b')");
    assert!(error.to_string().contains("File too large"), "{error}");
    assert_eq!(state(&mut db.session()), "0|0");
    limit("unlimited");
    session.run("SELECT ramal_merge('b')");
    assert_eq!(
        (state(&mut session).as_str(), session.number("SELECT count(*) FROM archive")),
        ("1|0", 9500)
    );
}

#[test]
fn prepared_transactions_in_a_branch_and_around_a_merge_outlast_a_crash() {
    let cluster = Cluster::new(&["max_prepared_transactions = 2"]);
    let (_, db) = bank(cluster.database());
    db.session().run("SELECT ramal_begin('b', enter => false)");
    let crash = || {
        cluster.kill();
        cluster.start();
    };
    let in_branch = || db.try_connect("postgres", "-c ramal.branch=b").unwrap();

    in_branch().run("BEGIN; SELECT pay(1, 1, 2); PREPARE TRANSACTION 'kept'");
    in_branch().run("BEGIN; SELECT pay(2, 3, 4); PREPARE TRANSACTION 'undone'");
    crash();
    db.session().run("ROLLBACK PREPARED 'undone'");
    let claim =
        db.session().spawn_blocked("BEGIN; SELECT ramal_merge('b'); PREPARE TRANSACTION 'merge'");
    db.session().run("COMMIT PREPARED 'kept'");
    claim.succeeds();
    crash();
    assert_eq!(state(&mut db.session()), "0|0");
    in_branch().fails("RM002", "SELECT pay(3, 5, 6)");
    db.session().fails("RM002", "SELECT ramal_merge('b')");
    db.session().run("COMMIT PREPARED 'merge'");
    assert_eq!(state(&mut db.session()), "1|0");
}

#[test]
fn a_branch_holds_while_every_cache_is_discarded_at_every_chance() {
    let (mut session, db) = bank(Database::new());
    session.run("SELECT ramal_begin('b'); SELECT pay(1, 1, 2)");
    if session.try_run("SET debug_discard_caches = 1").is_err() {
        return skip("debug_discard_caches needs a build with assertions, as in make soak");
    }
    session.run("SELECT pay_and_rekey(2, 2, 3)");
    assert_eq!(state(&mut db.session()), "0|0");
    session.run("SELECT ramal_merge('b')");
    assert_eq!(state(&mut db.session()), "2|0");
}

#[test]
fn the_mirror_holds_while_every_cache_is_discarded_at_every_chance() {
    let (mut session, db) = bank(Database::new());
    // It reaches the worker, which has yet to start, and not this session.
    let alter = format!("ALTER DATABASE {}", db.name);
    if session.try_run(&format!("{alter} SET debug_discard_caches = 1")).is_err() {
        return skip("debug_discard_caches needs a build with assertions, as in make soak");
    }
    for step in [
        "SELECT ramal_mirror('account'), ramal_mirror('card')",
        "SELECT pay_and_rekey(1, 1, 2), pay_all_and_close(2, 3, 4)",
        "ALTER TABLE account ADD note text DEFAULT 'new'; SELECT pay(3, 5, 6)",
    ] {
        session.run(step);
        session.run("SELECT ramal_wait('30 minutes')");
    }
    session.run(&format!("{alter} RESET debug_discard_caches"));
    assert_eq!(oracle::differences(&db, &Graph::of(&db)), [""; 0]);
}
