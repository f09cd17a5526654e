//! Scans, large updates and merges, in a branch against main.

use crate::report::Target::AtMost;
use crate::report::{Case, Report, interleave, milliseconds};
use crate::support::{Database, Session, peak_memory_during};

pub const CASES: &[Case] = &[
    ("branch-scan", scans),
    ("branch-update", large_update),
    ("branch-merge", merges),
    ("branch-growth", growth),
];

fn items(rows: u32) -> Database {
    let db = Database::with(&format!(
        "CREATE TABLE item (id int PRIMARY KEY, kind int, amount int, note text) WITH (autovacuum_enabled = off);
         INSERT INTO item SELECT i, i % 100, 0, md5(i::text) FROM generate_series(1, {rows}) i;
         CREATE TABLE other (id int PRIMARY KEY)"
    ));
    db.session().run("VACUUM ANALYZE");
    db
}

fn session(db: &Database) -> Session {
    db.try_connect("postgres", "-c synchronous_commit=off").unwrap()
}

fn timed(session: &mut Session, sql: &str, expected: &str) -> f64 {
    milliseconds(|| assert_eq!(session.value(sql), expected, "{sql}"))
}

/// On main, with the dead rows cleared away off the clock.
fn timed_write(session: &mut Session, sql: &str, rows: u64) -> f64 {
    let time = milliseconds(|| assert_eq!(session.run(sql), rows));
    session.run("VACUUM item");
    time
}

fn scans(report: &mut Report) {
    let db = items(1_000_000);
    let (mut branch, mut main) = (session(&db), session(&db));
    session(&db)
        .run("SELECT ramal_begin('neighbour'); UPDATE item SET amount = 1 WHERE id <= 1000");
    branch.run("SELECT ramal_begin('b'); INSERT INTO other VALUES (1)");
    let sum = "SELECT count(*), sum(amount) FROM item";
    let plans = [
        (
            "Aggregate of an unchanged table",
            "max_parallel_workers_per_gather = 0",
            sum,
            "1000000|0",
        ),
        ("The same in parallel", "max_parallel_workers_per_gather = 2", sum, "1000000|0"),
        (
            "The same from an index alone",
            "enable_seqscan = off",
            "SELECT count(*) FROM item WHERE id > 0",
            "1000000",
        ),
    ];
    for (name, setting, sql, expected) in plans {
        for session in [&mut branch, &mut main] {
            session.run(&format!("SET {setting}"));
        }
        report.compare(
            (name, "ms", AtMost(1.05)),
            41,
            || timed(&mut branch, sql, expected),
            || timed(&mut main, sql, expected),
        );
    }

    for session in [&mut branch, &mut main] {
        session.run("RESET enable_seqscan; SET max_parallel_workers_per_gather = 0");
    }
    branch.run("UPDATE item SET amount = 1 WHERE id % 2 = 0");
    let row = ("Full scan with half the rows changed", "ms", AtMost(3.0));
    report.compare(
        row,
        7,
        || timed(&mut branch, sum, "1000000|500000"),
        || timed(&mut main, sum, "1000000|0"),
    );
    branch.run("INSERT INTO item SELECT -i, 0, 0 FROM generate_series(1, 1000) i");
    report.compare(
        ("The same with 1,000 new rows too", "ms", AtMost(3.0)),
        7,
        || timed(&mut branch, sum, "1001000|500000"),
        || timed(&mut main, sum, "1000000|0"),
    );
}

fn large_update(report: &mut Report) {
    let [db, other] = [(); 2].map(|()| items(500_000));
    let (mut branch, mut main) = (session(&db), session(&other));
    let update = "UPDATE item SET amount = amount + 1";
    let in_branch = || {
        branch.run("SELECT ramal_begin('b')");
        let time = milliseconds(|| branch.run(update));
        assert_eq!(branch.number("SELECT sum(amount) FROM item"), 500_000);
        branch.run("SELECT ramal_discard('b')");
        branch.run("VACUUM");
        time
    };
    report.compare(("Update of 500,000 rows", "ms", AtMost(2.5)), 3, in_branch, || {
        timed_write(&mut main, update, 500_000)
    });
}

fn merges(report: &mut Report) {
    let one_row = "UPDATE item SET amount = amount + 1 WHERE id = i * 10";
    let in_a_loop = format!("DO $$ BEGIN FOR i IN 1..10000 LOOP {one_row}; END LOOP; END $$");
    let cases = [
        (
            "Merge of 100,000 rows from one statement",
            "UPDATE item SET amount = amount + 1",
            100_000,
            100_000,
            2.5,
        ),
        ("Merge of 10,000 one-row statements", &in_a_loop, 0, 10_000, 2.0),
    ];
    for (name, sql, count, changed, target) in cases {
        let [db, other] = [(); 2].map(|()| items(100_000));
        let (mut merger, mut main) = (session(&db), session(&other));
        let merge = || {
            merger.run("SELECT ramal_begin('b')");
            merger.run(sql);
            let time =
                timed(&mut merger, "SELECT changed FROM ramal_merge('b')", &changed.to_string());
            merger.run("VACUUM");
            time
        };
        report
            .compare((name, "ms", AtMost(target)), 5, merge, || timed_write(&mut main, sql, count));
        let sum = "SELECT sum(amount) FROM item";
        assert_eq!([merger.number(sum), main.number(sum)], [changed * 6; 2]);
    }
}

/// The time of a diff, a stale check, a merge and a discard of a branch that updated `rows` rows.
fn finish_branch(session: &mut Session, rows: u32) -> [f64; 4] {
    for branch in ["merged", "discarded"] {
        session.run(&format!("SELECT ramal_begin('{branch}')"));
        session.run(&format!("UPDATE item SET amount = amount + 1 WHERE id <= {rows}"));
    }
    session.run("SELECT ramal_checkout('main')");
    [
        timed(session, "SELECT count(*) FROM ramal_diff('merged')", &rows.to_string()),
        timed(session, "SELECT count(*) FROM ramal_stale('merged')", "0"),
        timed(session, "SELECT changed FROM ramal_merge('merged')", &rows.to_string()),
        milliseconds(|| session.run("SELECT ramal_discard('discarded')")),
    ]
}

fn growth(report: &mut Report) {
    let (large, small) = (items(1_000_000), items(10_000));
    let (mut on_large, mut on_small) = (session(&large), session(&small));
    let pairs =
        interleave(7, || finish_branch(&mut on_large, 1000), || finish_branch(&mut on_small, 1000));
    for (at, call) in ["Diff", "Stale check", "Merge", "Discard"].iter().enumerate() {
        let times: Vec<_> = pairs.iter().map(|(large, small)| (large[at], small[at])).collect();
        report.ratio(
            (&format!("{call} of 1,000 rows, in a table 100 times as large"), "ms", AtMost(2.0)),
            &times,
        );
    }

    let [much, little] = [300_000, 30_000].map(|rows| {
        let mut session = session(&large);
        peak_memory_during(session.pid, || finish_branch(&mut session, rows))
    });
    report.ratio(
        ("Backend memory for all four, at 300,000 rows and 30,000", "MB", AtMost(3.0)),
        &[(much, little)],
    );
}
