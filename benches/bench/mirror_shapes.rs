//! Shapes that the mirror was not tuned for, each at two sizes: no step may grow faster than its work.

use crate::mirror_subject::Subject;
use crate::report::{Case, Report, Target, milliseconds};

pub const CASES: &[Case] = &[("mirror-shapes", shapes)];

/// The ratio of the times for ten times the rows. `RAMAL_SCALE` multiplies both sizes.
const LINEAR: Target = Target::AtMost(20.0);

struct Shape {
    name: &'static str,
    /// The larger of the two sizes.
    size: u64,
    /// For the size `#`. It has a table `t` with a column `n`.
    schema: fn() -> String,
    /// Statements besides those that all shapes get. One named `delete` replaces the last of those.
    steps: &'static [(&'static str, &'static str)],
}

fn each(count: usize, pattern: &str) -> String {
    (0..count).map(|number| pattern.replace('@', &number.to_string())).collect()
}

const SHAPES: [Shape; 10] = [
    Shape {
        name: "uuid keys",
        size: 20_000,
        schema: || {
            "CREATE TABLE t (id uuid PRIMARY KEY, n int); INSERT INTO t SELECT gen_random_uuid(), generate_series(1, #)".into()
        },
        steps: &[("key change", "UPDATE t SET id = gen_random_uuid()")],
    },
    Shape {
        name: "text and composite keys",
        size: 20_000,
        schema: || {
            "CREATE TABLE t (a text, n int, b date, PRIMARY KEY (a, b)); INSERT INTO t SELECT md5(i::text), i, now() FROM generate_series(1, #) i".into()
        },
        steps: &[("migration", "ALTER TABLE t ADD m int DEFAULT 1")],
    },
    Shape {
        name: "100 columns",
        size: 2_000,
        schema: || {
            format!(
                "CREATE TABLE t (id int PRIMARY KEY, n int{}); INSERT INTO t SELECT generate_series(1, #)",
                each(98, ", c@ numeric DEFAULT @.5")
            )
        },
        steps: &[],
    },
    Shape {
        name: "1 MB values",
        size: 30,
        schema: || {
            "CREATE TABLE t (id int PRIMARY KEY, n int, v text); INSERT INTO t SELECT i, i, repeat(md5(i::text), 32768) FROM generate_series(1, #) i".into()
        },
        steps: &[],
    },
    Shape {
        name: "ten foreign keys",
        size: 5_000,
        schema: || {
            let columns = each(10, ", p@_id int REFERENCES p DEFAULT 1 + random() * 99");
            format!("CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(1, 100);
                     CREATE TABLE t (id int PRIMARY KEY, n int{columns}); INSERT INTO t SELECT generate_series(1, #)")
        },
        steps: &[],
    },
    Shape {
        name: "one parent",
        size: 30_000,
        schema: || {
            "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p VALUES (1), (2);
             CREATE TABLE t (id int PRIMARY KEY, n int, p_id int REFERENCES p ON UPDATE CASCADE); INSERT INTO t SELECT generate_series(1, #), 0, 1".into()
        },
        steps: &[
            ("parent's key change", "UPDATE p SET id = 3 WHERE id = 1"),
            ("new parent", "UPDATE t SET p_id = 2"),
        ],
    },
    Shape {
        name: "a huge parent",
        size: 1_000_000,
        schema: || {
            "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p VALUES (1);
             CREATE TABLE t (id int PRIMARY KEY, n int, p_id int); INSERT INTO t SELECT generate_series(1, #), 0, 1;
             ALTER TABLE t ADD FOREIGN KEY (p_id) REFERENCES p ON DELETE CASCADE".into()
        },
        steps: &[("delete", "DELETE FROM p")],
    },
    Shape {
        name: "join table with a hub",
        size: 10_000,
        schema: || {
            "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(0, #);
             CREATE TABLE t (a int REFERENCES p, b int REFERENCES p, n int, PRIMARY KEY (a, b));
             INSERT INTO t SELECT i % 2 * i, (1 - i % 2) * i FROM generate_series(1, #) i"
                .into()
        },
        steps: &[("resync", "SELECT ramal_resync('t')")],
    },
    Shape {
        name: "join table of 40 edges at each end",
        size: 40_000,
        schema: || {
            "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(0, # / 40);
             CREATE TABLE t (a int REFERENCES p, b int REFERENCES p, n int, PRIMARY KEY (a, b));
             INSERT INTO t SELECT i / 40, (i / 40 + i % 40) % (# / 40) FROM generate_series(0, # - 1) i"
                .into()
        },
        steps: &[],
    },
    Shape {
        name: "tables",
        size: 500,
        schema: || {
            "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1);
             DO $$ BEGIN FOR i IN 2..# LOOP
                 EXECUTE format('CREATE TABLE t%s (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE CASCADE); INSERT INTO t%1$s VALUES (1, 1)', i);
             END LOOP; END $$".into()
        },
        steps: &[("migration", "ALTER TABLE t2 ADD m int")],
    },
];

fn measure(shape: &Shape, size: u64) -> Vec<(&'static str, f64)> {
    let mut subject = Subject::unmapped(&(shape.schema)().replace('#', &size.to_string()));
    let mut times = vec![("copy", subject.time("SELECT ramal_mirror_schema('public')"))];
    let (delete, steps): (Vec<(&str, &str)>, Vec<_>) =
        shape.steps.iter().partition(|step| step.0 == "delete");
    for (step, sql) in [("update", "UPDATE t SET n = 7")].into_iter().chain(steps) {
        times.push((step, subject.time(sql)));
    }
    times.push((
        "verify",
        milliseconds(|| assert_eq!(subject.pg.number("SELECT count(*) FROM ramal_verify()"), 0)),
    ));
    times.push(("delete", subject.time(delete.first().map_or("DELETE FROM t", |step| step.1))));
    assert_eq!(subject.pg.number("SELECT count(*) FROM ramal_verify('t')"), 0);
    times
}

fn shapes(report: &mut Report) {
    let scale: u64 = std::env::var("RAMAL_SCALE")
        .map_or(1, |scale| scale.parse().expect("RAMAL_SCALE is a number"));
    let only = std::env::var("RAMAL_ONLY").unwrap_or_default();
    for shape in SHAPES.iter().filter(|shape| shape.name.contains(&only)) {
        let size = shape.size * scale;
        for ((step, small), (_, large)) in
            measure(shape, size / 10).into_iter().zip(measure(shape, size))
        {
            report.ratio(
                (&format!("{}, {size} / a tenth: {step}", shape.name), "ms", LINEAR),
                &[(large, small)],
            );
        }
    }
}
