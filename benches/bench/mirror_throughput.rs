//! The mirror against its floor: rates, latency, memory and idleness.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::mirror_floor::{self as floor, Connection, Floor, ROW, TABLE, row};
use crate::mirror_subject::{Subject, records};
use crate::report::{Case, Report, Target, interleave, milliseconds, quantile};
use crate::support::{Graph, peak_memory_during};

pub const CASES: &[Case] = &[
    ("mirror-rows", rows),
    ("mirror-edges", edges),
    ("mirror-pgbench", pgbench),
    ("mirror-copy", copy),
    ("mirror-latency", latency),
    ("mirror-memory", memory),
    ("mirror-idle", idle),
];

const ROWS: u64 = 200_000;
const PARENTS: u64 = 10_000;
/// A prime, by which keys are visited in a scattered order.
const STRIDE: u64 = 104_729;

fn scattered() -> impl Iterator<Item = u64> {
    (0..ROWS).map(|step| step * STRIDE % ROWS)
}

/// Rows a second for a backlog of `statement`, in transactions of `size` rows.
/// It runs for the keys `i` of a series; `v` and `parents` are given.
fn backlog(subject: &mut Subject, statement: &str, size: u64, parents: u64) -> f64 {
    let series = format!("generate_series(low, low + {size} - 1)");
    let script = format!(
        "DO $$ DECLARE v int = 0; parents int = {parents}; BEGIN FOR low IN 0..{ROWS} - 1 BY {size} LOOP {}; COMMIT; END LOOP; END $$",
        statement.replace("$keys", &series).replace(
            "$scattered",
            &format!("ARRAY(SELECT i::int8 * {STRIDE} % {ROWS} FROM {series} i)")
        )
    );
    ROWS as f64 / subject.drain(|subject| _ = subject.pg.run(&script)) * 1e3
}

fn insert() -> String {
    format!("INSERT INTO t SELECT {ROW} FROM $keys i")
}

const UPDATE: &str =
    "UPDATE t SET name = 'customer name ' || id || ' v1' WHERE id = ANY ($scattered)";

fn assert_updated(graph: &Graph) {
    assert_eq!(
        (graph.count("(n:t) WHERE n.name ENDS WITH 'v1'"), records(graph, "t")),
        (ROWS, ROWS)
    );
}

/// Prints one line for each figure that a round gives.
fn print<const N: usize>(
    report: &mut Report,
    lines: [(&str, f64); N],
    pairs: &[([f64; N], [f64; N])],
) {
    for (index, (name, target)) in lines.into_iter().enumerate() {
        let pairs: Vec<_> =
            pairs.iter().map(|(subject, reference)| (subject[index], reference[index])).collect();
        report.ratio((name, "rows/s", Target::AtLeast(target)), &pairs);
    }
}

fn rows(report: &mut Report) {
    let subject = || {
        let mut one_by_one = Subject::of(&format!("CREATE TABLE t {TABLE}"));
        let single = backlog(&mut one_by_one, &insert(), 1, PARENTS);
        assert_eq!(records(&one_by_one.graph, "t"), ROWS);
        drop(one_by_one);
        let mut subject = Subject::of(&format!("CREATE TABLE t {TABLE}"));
        let (inserts, updates) = (
            backlog(&mut subject, &insert(), 1000, PARENTS),
            backlog(&mut subject, UPDATE, 1000, PARENTS),
        );
        assert_updated(&subject.graph);
        let deletes =
            backlog(&mut subject, "DELETE FROM t WHERE id = ANY ($scattered)", 1000, PARENTS);
        assert_eq!(records(&subject.graph, "t"), 0);
        [inserts, single, updates, deletes]
    };
    let reference = || {
        let mut floor = Floor::new();
        let inserts = floor.apply(floor::UPSERT, (0..ROWS).map(|key| row(key, 0, PARENTS)));
        let updates = floor.apply(floor::UPSERT, scattered().map(|key| row(key, 1, PARENTS)));
        assert_updated(&floor.graph);
        let deletes = floor.apply(floor::DELETE, scattered().map(|key| json!([key])));
        assert_eq!(records(&floor.graph, "t"), 0);
        [inserts, inserts, updates, deletes]
    };
    let lines = [
        ("inserts, 1,000 a transaction / MERGE floor", 1.0),
        ("inserts, one a transaction / MERGE floor", 1.0),
        ("updates at random keys / floor", 0.9),
        ("deletes at random keys / floor", 0.9),
    ];
    print(report, lines, &interleave(2, subject, reference));
}

fn edges(report: &mut Report) {
    let with_parents = |parents: u64| {
        let mut subject = Subject::of(&format!(
            "CREATE TABLE p (id bigint PRIMARY KEY); INSERT INTO p SELECT generate_series(0, {parents});
             CREATE TABLE t {TABLE}; ALTER TABLE t ADD FOREIGN KEY (pid) REFERENCES p"
        ));
        let (inserts, updates) = (
            backlog(&mut subject, &insert(), 1000, parents),
            backlog(&mut subject, UPDATE, 1000, parents),
        );
        assert_updated(&subject.graph);
        assert_eq!(records(&subject.graph, "PID"), ROWS);
        (inserts, updates)
    };
    let subject = || {
        let (many, one) = (with_parents(PARENTS), with_parents(1));
        [many.0, many.1, one.1]
    };
    let reference = || {
        let mut floor = Floor::new();
        floor.apply("CREATE (:p {id: r[0]})", (0..PARENTS).map(|key| json!([key])));
        let inserts = floor.apply(
            &format!("{} {}", floor::UPSERT, floor::EDGE),
            (0..ROWS).map(|key| row(key, 0, PARENTS)),
        );
        let updates = floor.apply(floor::UPSERT, scattered().map(|key| row(key, 1, PARENTS)));
        assert_updated(&floor.graph);
        assert_eq!(records(&floor.graph, "PID"), ROWS);
        [inserts, updates, updates]
    };
    let lines = [
        ("inserts with one edge / floor", 0.9),
        ("updates that keep their edge / update floor", 0.7),
        ("the same, 200,000 children of one parent", 0.7),
    ];
    print(report, lines, &interleave(2, subject, reference));
}

fn pgbench(report: &mut Report) {
    let mut subject = Subject::unmapped("");
    subject.db.tool("pgbench", &["--initialize", "--quiet"]);
    subject.time("ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY; SELECT ramal_mirror_schema('public')");
    let (load, mut floor) = (crate::pgbench::Load::builtin("tpcb-like", 3_000), Floor::new());
    let rows = 4 * crate::pgbench::CLIENTS * load.transactions;
    let drain =
        || f64::from(rows) / subject.drain(|subject| _ = load.run(&subject.db, "main")) * 1e3;
    let reference = || floor.row_by_row(4, (0..2_000).map(|key| row(key, 0, PARENTS)));
    report.compare(
        ("pgbench's backlog / one request a row", "rows/s", Target::AtLeast(25.0)),
        2,
        drain,
        reference,
    );
    let total = subject.graph.value("MATCH (n:pgbench_accounts) RETURN sum(n.abalance)");
    assert_eq!(total, subject.pg.number("SELECT sum(delta) FROM pgbench_history"));
}

fn fill(table: &str, rows: u64) -> String {
    format!(
        "INSERT INTO {table} SELECT {ROW} FROM generate_series(0, {rows} - 1) i, (VALUES (0, {PARENTS})) given (v, parents)"
    )
}

fn copy(report: &mut Report) {
    const COPIED: u64 = 2 * ROWS;
    let subject = || {
        let mut subject = Subject::of("CREATE TABLE first (id int PRIMARY KEY)");
        subject.time(&format!("CREATE TABLE t {TABLE}; {}", fill("t", COPIED)));
        let time = subject.time("SELECT ramal_mirror('t')");
        assert_eq!(records(&subject.graph, "t"), COPIED);
        COPIED as f64 / time * 1e3
    };
    let reference = || {
        let mut floor = Floor::new();
        let rate = floor.insert((0..COPIED).map(|key| row(key, 0, PARENTS)));
        assert_eq!(records(&floor.graph, "t"), COPIED);
        rate
    };
    report.compare(
        ("initial copy / plain-insert floor", "rows/s", Target::AtLeast(1.0)),
        3,
        subject,
        reference,
    );
}

/// The milliseconds that each of 500 steps reports, at 200 steps a second.
fn paced(mut step: impl FnMut() -> f64) -> Vec<f64> {
    let start = Instant::now();
    let at_its_time = |number: u32| {
        std::thread::sleep(
            (start + Duration::from_millis(5) * number).saturating_duration_since(Instant::now()),
        );
        step()
    };
    (0..500).map(at_its_time).collect()
}

fn latency(report: &mut Report) {
    let (mut subject, mut floor) = (Subject::of(&format!("CREATE TABLE t {TABLE}")), Floor::new());
    subject.pg.run("RESET synchronous_commit");
    let (mut reader, mut keys, mut floor_keys) = (Connection::to(&subject.graph), 0_i64.., 0..);
    let insert = format!(
        "INSERT INTO t SELECT {ROW} FROM (VALUES ($1::int8, 0, {PARENTS})) given (i, v, parents)"
    );
    let insert = subject.pg.client.prepare(&insert).unwrap();
    // From the commit's return to that of the first query which finds the row, so up to a query and a pause too long.
    let mut commit = || {
        let key = keys.next().unwrap();
        let query = reader.request(
            "query",
            &floor::body("sql", "SELECT id FROM t WHERE id = :id", json!({"id": key})),
        );
        subject.pg.client.execute(&insert, &[&key]).unwrap();
        milliseconds(|| {
            while !reader.send(&query).contains("\"id\"") {
                // A reader that never pauses keeps a core from the mirror until the scheduler's next tick.
                std::thread::sleep(Duration::from_micros(100));
            }
        })
    };
    let mut write = || {
        let request = floor.fenced(floor::UPSERT, &[row(floor_keys.next().unwrap(), 0, PARENTS)]);
        milliseconds(|| floor.connection.send(&request))
    };
    // The JVM compiles a path only after thousands of calls.
    (0..4_000).for_each(|_| _ = (commit(), write()));
    let rounds = interleave(2, || paced(&mut commit), || paced(&mut write));
    let medians: Vec<_> =
        rounds.iter().map(|(a, b)| (quantile(a.clone(), 0.5), quantile(b.clone(), 0.5))).collect();
    report
        .ratio(("commit to visible, p50 / a one-row request", "ms", Target::AtMost(3.0)), &medians);
    report.absolute(
        ("commit to visible, p99", "ms", Target::AtMost(5.0)),
        quantile(rounds.iter().flat_map(|round| round.0.clone()), 0.99),
    );
    report.absolute(
        ("a one-row request, p99", "ms", Target::None),
        quantile(rounds.into_iter().flat_map(|round| round.1), 0.99),
    );
}

fn memory(report: &mut Report) {
    let mut subject = Subject::of(&format!("CREATE TABLE t {TABLE}"));
    let peak = peak_memory_during(subject.worker(), || subject.time(&fill("t", 2_000_000)));
    assert_eq!(records(&subject.graph, "t"), 2_000_000);
    report
        .absolute(("worker's memory, a transaction of 2M rows", "MB", Target::AtMost(256.0)), peak);

    let mut subject = Subject::of("CREATE TABLE first (id int PRIMARY KEY)");
    subject.time("CREATE TABLE t AS SELECT generate_series(1, 10000000) id; ALTER TABLE t ADD PRIMARY KEY (id)");
    let peak = peak_memory_during(subject.worker(), || subject.time("SELECT ramal_mirror('t')"));
    assert_eq!(records(&subject.graph, "t"), 10_000_000);
    report.absolute(
        ("worker's memory, a copy of 10M one-column rows", "MB", Target::AtMost(256.0)),
        peak,
    );
}

fn idle(report: &mut Report) {
    // Long enough for a heartbeat.
    const WATCHED: Duration = Duration::from_secs(12);
    let mut subject = Subject::of(&format!("CREATE TABLE t {TABLE}"));
    let threads = format!("/proc/{}/task", subject.worker());
    let nanoseconds = || -> f64 {
        let of_thread = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("schedstat")).unwrap()
        };
        let all = std::fs::read_dir(&threads).unwrap().flatten().map(of_thread);
        all.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    };
    let before = nanoseconds();
    std::thread::sleep(WATCHED);
    let share = (nanoseconds() - before) / WATCHED.as_nanos() as f64 * 100.0;
    report.absolute(("idle worker", "% core", Target::AtMost(0.1)), share);
}
