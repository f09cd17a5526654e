//! Many small transactions, in a branch against main.

use crate::pgbench::{self, CLIENTS, Load};
use crate::report::Target::{AtLeast, AtMost, Between};
use crate::report::{Case, Report, Target};
use crate::support::{Cluster, Database, Server};

pub const CASES: &[Case] = &[
    ("self-check", self_check),
    ("branch-main", session_on_main),
    ("branch-select", point_selects),
    ("branch-tpcb", tpcb),
    ("branch-partitions", partitions),
    ("branch-begin", many_branches),
];

/// Many short rounds, as a machine's speed drifts by more between long ones than the targets allow.
const ROUNDS: usize = 15;

const ONE_WRITE: &str = "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;";

fn selects() -> Load {
    Load::builtin("select-only", 8000)
}

fn transfers() -> Load {
    Load::builtin("tpcb-like", 400)
}

/// A branch that has changed one account in 500, as one that has changed none is main.
fn begin_with_changes(db: &Database, branch: &str, track_reads: bool) {
    let mut session = db.session();
    session.run(&format!("SELECT ramal_begin('{branch}', track_reads => {track_reads})"));
    assert_eq!(
        session.run("UPDATE pgbench_accounts SET filler = 'changed' WHERE aid % 500 = 0"),
        1000
    );
}

/// Every transfer of every round is there, whole.
fn check_transfers(db: &Database, branch: &str) {
    let mut session = db.try_connect("postgres", &format!("-c ramal.branch={branch}")).unwrap();
    let count = (ROUNDS as u32 + 1) * CLIENTS * transfers().transactions;
    let balanced = "SELECT count(*), sum(delta) = (SELECT sum(abalance) FROM pgbench_accounts)
                       AND sum(delta) = (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history";
    assert_eq!(session.value(balanced), format!("{count}|t"));
}

/// What the method reads when both sides do the same work.
fn self_check(report: &mut Report) {
    let [one, other] = [(); 2].map(|()| pgbench::database(&Server::shared()));
    for (name, load) in
        [("Point selects against themselves", selects()), ("TPC-B against itself", transfers())]
    {
        report.compare(
            (name, "tx/s", Between(0.97, 1.03)),
            ROUNDS,
            || load.run(&one, "main"),
            || load.run(&other, "main"),
        );
    }
}

fn session_on_main(report: &mut Report) {
    let with = Cluster::new(&["fsync = on"]);
    let without = Cluster::new(&["fsync = on", "shared_preload_libraries = ''"]);
    let (db, plain) = (pgbench::database(&with), pgbench::initialized(without.plain_database()));
    begin_with_changes(&db, "open", true);
    for (name, load) in [("Point selects", selects()), ("TPC-B", transfers())] {
        let name = format!("{name} on main, against Postgres without ramal");
        report.compare(
            (&name, "tx/s", AtLeast(0.98)),
            ROUNDS,
            || load.run(&db, "main"),
            || load.run(&plain, "main"),
        );
    }
    check_transfers(&db, "main");
}

fn point_selects(report: &mut Report) {
    let (db, load) = (pgbench::database(&Server::shared()), selects());
    for (name, branch, track_reads, target) in [
        ("Point selects", "plain", false, 0.9),
        ("Point selects, reads tracked", "tracking", true, 0.75),
    ] {
        begin_with_changes(&db, branch, track_reads);
        report.compare(
            (name, "tx/s", AtLeast(target)),
            ROUNDS,
            || load.run(&db, branch),
            || load.run(&db, "main"),
        );
    }
    // No read can be stored at its commit for less.
    let writing = Load::script(
        "\\set aid random(1, 500000)\nSELECT abalance, pg_current_xact_id() FROM pgbench_accounts WHERE aid = :aid;",
        load.transactions,
    );
    report.compare(
        ("For scale: on main, with an empty commit record", "tx/s", Target::None),
        ROUNDS,
        || writing.run(&db, "main"),
        || load.run(&db, "main"),
    );
    let read = db.session().value(
        "SELECT format('SELECT count(*) FROM ramal_store.%s_reads', prefix) FROM ramal.storage",
    );
    assert!(db.session().number(&read) > 250_000, "reads were not tracked");
    db.try_connect("postgres", "-c ramal.branch=tracking")
        .unwrap()
        .run("SELECT FROM pgbench_accounts");
    report.compare(
        ("The same, of rows that were read before", "tx/s", AtLeast(0.75)),
        ROUNDS,
        || load.run(&db, "tracking"),
        || load.run(&db, "main"),
    );
    let mut main = db.session();
    main.run("UPDATE pgbench_accounts SET abalance = 1 WHERE aid <= 499");
    assert_eq!(main.number("SELECT count(*) FROM ramal_stale('plain')"), 0);
    assert_eq!(main.number("SELECT count(*) FROM ramal_stale('tracking')"), 499);
}

fn tpcb(report: &mut Report) {
    let [db, other] = [(); 2].map(|()| pgbench::database(&Server::shared()));
    db.session().run("SELECT ramal_begin('b')");
    let load = transfers();
    report.compare(
        ("TPC-B", "tx/s", AtLeast(0.6)),
        ROUNDS,
        || load.run(&db, "b"),
        || load.run(&other, "main"),
    );
    check_transfers(&db, "b");
    check_transfers(&other, "main");
}

fn partitions(report: &mut Report) {
    let [db, other] = [(); 2].map(|()| {
        Database::with(
            "CREATE TABLE events (id bigserial PRIMARY KEY, note text) PARTITION BY HASH (id);
             DO $$ BEGIN FOR i IN 0..199 LOOP
                 EXECUTE format('CREATE TABLE events_%s PARTITION OF events FOR VALUES WITH (MODULUS 200, REMAINDER %1$s)', i);
             END LOOP; END $$",
        )
    });
    let mut branch = db.session();
    branch.run("SELECT ramal_begin('b')");
    // Each run has new sessions, and must be long beside the filling of their caches.
    for (name, rows, transactions) in [
        ("Insert of one row into 200 partitions", 1, 8000),
        ("Insert of 1,000 rows into 200 partitions", 1000, 40),
    ] {
        let load = Load::script(
            &format!("INSERT INTO events (note) SELECT 'note' FROM generate_series(1, {rows})"),
            transactions,
        );
        report.compare(
            (name, "us/tx", AtMost(2.0)),
            5,
            || 1e6 / load.run(&db, "b"),
            || 1e6 / load.run(&other, "main"),
        );
    }
    let count = "SELECT count(*) FROM events";
    assert_eq!(branch.number(count), other.session().number(count));
    assert_eq!(db.session().number(count), 0);
}

fn many_branches(report: &mut Report) {
    const BRANCHES: u32 = 100_000;
    let [crowded, quiet] = [(); 2].map(|()| pgbench::database(&Server::shared()));
    let script =
        |begin| format!("\\set aid random(1, 500000)\nBEGIN;\n{begin}\n{ONE_WRITE}\nCOMMIT;");
    let each = BRANCHES / CLIENTS / 10;
    let (branching, plain) =
        (Load::script(&script("SELECT ramal_begin();"), each), Load::script(&script(""), each));

    let mut main = crowded.session();
    let size = "SELECT pg_database_size(current_database())";
    let before = main.number(size);
    let row = ("ramal_begin, one write and commit", "us/tx", AtMost(3.0));
    report.compare(
        row,
        9,
        || 1e6 / branching.run(&crowded, "main"),
        || 1e6 / plain.run(&quiet, "main"),
    );
    assert_eq!(
        main.number("SELECT count(*) FROM ramal.branches WHERE status = 'open' AND writes = 1"),
        i64::from(BRANCHES)
    );
    let bytes = (main.number(size) - before) as f64 / f64::from(BRANCHES);
    report.absolute(("Each of 100,000 open one-row branches", "bytes", AtMost(1500.0)), bytes);

    for db in [&crowded, &quiet] {
        db.session().run("VACUUM ANALYZE");
        begin_with_changes(db, "b", true);
    }
    for (name, load) in [("Point selects", selects()), ("TPC-B", transfers())] {
        let name = format!("{name} in a branch among those, against alone");
        report.compare(
            (&name, "tx/s", AtLeast(0.9)),
            9,
            || load.run(&crowded, "b"),
            || load.run(&quiet, "b"),
        );
    }
}
