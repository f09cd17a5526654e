//! Every branch function on unusual tables, at one size and at ten times that.

use crate::report::Target::AtMost;
use crate::report::{Case, Report, figure, milliseconds};
use crate::support::Database;

pub const CASES: &[Case] = &[("branch-shapes", shapes)];

/// `{n}` stands for the size in both.
struct Shape {
    name: &'static str,
    size: u32,
    setup: String,
    write: &'static str,
}

/// What is timed after the write, in an order in which each call has work to do.
const CALLS: [(&str, &str); 14] = [
    ("diff", "SELECT count(after) FROM ramal_diff('b')"),
    ("show", "SELECT count(*) FROM ramal_show('b')"),
    ("log", "SELECT count(input) FROM ramal_log('b')"),
    ("stale", "SELECT count(*) FROM ramal_stale('b')"),
    ("claim", "SELECT ramal_claim('b'), ramal_release('b')"),
    ("fork", "SELECT ramal_fork('b', 'f', enter => false)"),
    ("rebase", "SELECT ramal_rebase('f')"),
    ("propose", "SELECT ramal_propose('f')"),
    ("withdraw", "SELECT ramal_withdraw('f')"),
    ("discard", "SELECT ramal_discard('f')"),
    ("merge", "SELECT changed FROM ramal_merge('b')"),
    ("revert", "SELECT ramal_revert('b', 'r')"),
    ("remerge", "SELECT changed FROM ramal_merge('r')"),
    ("prune", "SELECT ramal_prune('0')"),
];

/// Shorter calls are mostly fixed costs and noise, and count as this long.
const FLOOR_MS: f64 = 5.0;

fn all_shapes() -> Vec<Shape> {
    let repeat = |count: u32, part: &str| {
        (1..=count).map(|i| part.replace('#', &i.to_string())).collect::<String>()
    };
    let table = |columns: &str, values: &str| {
        format!(
            "CREATE TABLE t (v int, {columns}); INSERT INTO t SELECT 0, {values} FROM generate_series(1, {{n}}) i;"
        )
    };
    let update = "UPDATE t SET v = v + 1";
    let shape = |name, size, setup, write| Shape { name, size, setup, write };
    let parents =
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(1, 100);";
    vec![
        shape("uuid keys", 1000, table("id uuid PRIMARY KEY", "md5(i::text)::uuid"), update),
        shape("text keys", 1000, table("id text PRIMARY KEY", "repeat(md5(i::text), 3)"), update),
        shape("composite keys", 1000, table("a int, b text, c date, PRIMARY KEY (a, b, c)", "i % 3, i, '2000-01-01'"), update),
        shape(
            "one-row writes",
            300,
            table("id int PRIMARY KEY", "i"),
            "DO $$ BEGIN FOR i IN 1..{n} LOOP
                 UPDATE t SET v = 1 WHERE id = i; INSERT INTO t VALUES (0, -i); DELETE FROM t WHERE id = i AND i % 2 = 0; COMMIT;
             END LOOP; END $$",
        ),
        shape(
            "one hot row",
            300,
            table("id int PRIMARY KEY", "i"),
            "DO $$ BEGIN FOR i IN 1..{n} LOOP UPDATE t SET v = v + 1 WHERE id = 1; COMMIT; END LOOP; END $$",
        ),
        shape("100 columns", 300, table(&format!("id int PRIMARY KEY{}", repeat(98, ", c# text")), &format!("i{}", repeat(98, ", i + #"))), update),
        shape(
            "1 MB values",
            2,
            table("id int PRIMARY KEY, body text", "i, (SELECT string_agg(md5((i * j)::text), '') FROM generate_series(1, 32768) j)"),
            "UPDATE t SET body = body || 'x'",
        ),
        shape(
            "tables",
            50,
            "DO $$ BEGIN FOR i IN 1..{n} LOOP EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY, v int); INSERT INTO t%1$s VALUES (1, 0)', i); END LOOP; END $$".into(),
            "DO $$ BEGIN FOR i IN 1..{n} LOOP EXECUTE format('UPDATE t%s SET v = 1', i); COMMIT; END LOOP; END $$",
        ),
        shape(
            "ten foreign keys",
            300,
            format!("{parents} CREATE TABLE t (id int PRIMARY KEY{})", repeat(10, ", r# int DEFAULT # REFERENCES p")),
            "INSERT INTO t SELECT generate_series(1, {n})",
        ),
        shape(
            "cascaded children",
            3000,
            format!("{parents} {} CREATE INDEX ON t (p)", table("id int PRIMARY KEY, p int REFERENCES p ON DELETE CASCADE", "i, 1")),
            "DELETE FROM p WHERE id = 1",
        ),
        shape(
            "idle children",
            100_000,
            format!(
                "{parents} ALTER TABLE p ADD v int; {} ALTER TABLE t ADD FOREIGN KEY (p) REFERENCES p ON DELETE CASCADE; CREATE INDEX ON t (p)",
                table("id int PRIMARY KEY, p int", "i, 1")
            ),
            "UPDATE p SET v = 1 WHERE id = 1; DELETE FROM p WHERE id = 2",
        ),
    ]
}

/// The time of the write, and of each call.
fn measure(shape: &Shape, size: u32) -> Vec<f64> {
    let sized = |sql: &str| sql.replace("{n}", &size.to_string());
    let db = Database::with(&sized(&shape.setup));
    let mut session = db.try_connect("postgres", "-c synchronous_commit=off").unwrap();
    session.run("ANALYZE; SELECT ramal_begin('b')");
    let mut times = vec![milliseconds(|| session.run(&sized(shape.write)))];
    session.run("SELECT ramal_checkout('main')");
    let changed = session.value("SELECT count(*) FROM ramal_diff('b')");
    assert_ne!(changed, "0", "{}", shape.name);
    for (call, sql) in CALLS {
        let mut result = String::new();
        times.push(milliseconds(|| result = session.value(sql)));
        assert!(
            !call.ends_with("merge") || result == changed,
            "{}: {call} of {result} rows, not {changed}",
            shape.name
        );
    }
    times
}

fn shapes(report: &mut Report) {
    let calls: Vec<_> = ["write"].into_iter().chain(CALLS.map(|(call, _)| call)).collect();
    let line = |head: String, cells: Vec<String>| {
        println!(
            "  {head:<26}{}",
            cells.iter().map(|cell| format!("{cell:>9}")).collect::<String>()
        );
    };
    line("ms".into(), calls.iter().map(|&call| call.into()).collect());
    let mut steepest = Vec::new();
    for shape in all_shapes() {
        let [small, large] = [shape.size, shape.size * 10].map(|size| {
            let times = measure(&shape, size);
            line(
                format!("{} x {size}", shape.name),
                times.iter().map(|&time| figure(time)).collect(),
            );
            times
        });
        let pairs = large
            .iter()
            .zip(small)
            .map(|(large, small)| (large.max(FLOOR_MS), small.max(FLOOR_MS)));
        let (pair, call) =
            pairs.zip(&calls).max_by(|(a, _), (b, _)| (a.0 / a.1).total_cmp(&(b.0 / b.1))).unwrap();
        steepest.push((format!("Ten times the {}: {call} grows most", shape.name), pair));
    }
    for (name, pair) in steepest {
        // Linear is 10, and quadratic 100.
        report.ratio((&name, "ms", AtMost(20.0)), &[pair]);
    }
}
