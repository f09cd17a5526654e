//! Random statements whose effect does not depend on the order in which rows are scanned.

use crate::support::Rng;
use crate::table::{Field, Key, Table, equalities, join, literal, literals, names, one_in, pick};

#[derive(Clone)]
pub struct Statement {
    pub sql: String,
    /// Whether it meets its rows in a fixed order. If not, it may meet either of two violations first.
    pub fixed_order: bool,
}

impl Statement {
    pub fn new(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), fixed_order: false }
    }

    fn in_fixed_order(sql: String) -> Self {
        Self { fixed_order: true, ..Self::new(sql) }
    }
}

pub struct Generator<'a> {
    rng: &'a mut Rng,
    tables: &'a [Table],
    table: &'a Table,
    statements: Vec<Statement>,
}

pub fn random_statements(rng: &mut Rng, tables: &[Table], count: usize) -> Vec<Statement> {
    let mut generator = Generator { rng, tables, table: &tables[0], statements: Vec::new() };
    while generator.statements.len() < count {
        match generator.rng.u32(..12) {
            0 => generator.transaction(),
            1 => generator.setting(),
            _ => generator.statement(),
        }
    }
    generator.statements
}

impl<'a> Generator<'a> {
    fn push(&mut self, sql: impl Into<String>) {
        self.statements.push(Statement::new(sql));
    }

    fn any_table(&mut self) -> &'a Table {
        &self.tables[self.rng.usize(..self.tables.len())]
    }

    fn setting(&mut self) {
        let switch =
            pick(self.rng, &["seqscan", "seqscan", "indexscan", "bitmapscan", "hashjoin", "sort"]);
        let sql = match self.rng.u32(..6) {
            0 => pick(self.rng, &["SET ROLE app", "SET ROLE app", "RESET ROLE"]).into(),
            1 => format!("SET app.tenant = {}", self.rng.u32(1..=2)),
            2 => "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0".into(),
            _ => format!("SET enable_{switch} = {}; RESET parallel_setup_cost", one_in(self.rng, 4)),
        };
        self.push(sql);
    }

    fn transaction(&mut self) {
        let level = pick(self.rng, &["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]);
        self.push(format!("BEGIN ISOLATION LEVEL {level}"));
        for _ in 0..self.rng.u32(1..8) {
            match self.rng.u32(..10) {
                0 => {
                    let mode = pick(self.rng, &["DEFERRED", "IMMEDIATE"]);
                    self.push(format!("SET CONSTRAINTS ALL {mode}"));
                }
                1 => self.cursor(),
                2 => self.setting(),
                3..=5 => {
                    self.push("SAVEPOINT s");
                    self.statement();
                    let end = pick(self.rng, &["RELEASE s", "ROLLBACK TO s"]);
                    self.push(end);
                }
                _ => self.statement(),
            }
        }
        let end = pick(self.rng, &["COMMIT", "COMMIT", "COMMIT", "ROLLBACK"]);
        self.push(end);
    }

    fn cursor(&mut self) {
        self.table = self.any_table();
        let (name, key) = (&self.table.name, self.table.key.list("id"));
        if self.rng.bool() {
            self.push(format!("DECLARE c SCROLL CURSOR FOR SELECT * FROM {name} ORDER BY {key}"));
            for _ in 0..4 {
                let fetch = pick(
                    self.rng,
                    &["FORWARD 5", "BACKWARD 2", "NEXT", "PRIOR", "LAST", "ABSOLUTE 3"],
                );
                self.push(format!("FETCH {fetch} c"));
                if one_in(self.rng, 4) {
                    self.statement();
                }
            }
        } else {
            self.push(format!(
                "DECLARE c CURSOR FOR SELECT * FROM {name} ORDER BY {key} FOR UPDATE"
            ));
            self.push("FETCH 2 c");
            self.push(format!("UPDATE {name} SET n = n + 1 WHERE CURRENT OF c"));
        }
        self.push("CLOSE c");
    }

    fn statement(&mut self) {
        self.table = self.any_table();
        let statement = match self.rng.u32(..24) {
            0..=3 => Statement::in_fixed_order(self.insert() + self.returning()),
            4..=5 => Statement::in_fixed_order(self.upsert()),
            6 => Statement::in_fixed_order(self.copy()),
            7..=10 => Statement::new(self.update_one() + self.returning()),
            11..=12 => Statement::new(self.update_many() + self.returning()),
            13..=14 => Statement::new(self.delete() + self.returning()),
            15 => Statement::new(self.merge()),
            16 => Statement::new(self.compound()),
            _ => Statement::new(self.select()),
        };
        self.statements.push(statement);
    }

    fn returning(&mut self) -> &'static str {
        pick(self.rng, &["", " RETURNING *"])
    }

    fn target(&mut self) -> String {
        format!("{}{}", self.table.name, if one_in(self.rng, 8) { "_view" } else { "" })
    }

    fn one_row(&mut self) -> String {
        equalities(&self.table.random_key(self.rng), " AND ")
    }

    /// A condition for each kind of index.
    fn some_rows(&mut self) -> String {
        let (a, b) = (self.rng.u32(..100), self.rng.u32(..100));
        match self.rng.u32(..9) {
            0 => format!("n BETWEEN {a} AND {}", a + 15),
            1 => format!("n IN ({a}, {b}, 7)"),
            2 => format!("code < {}", a / 2),
            3 => "code IS NULL".into(),
            4 => format!("tags @> '{{{}}}'", a % 6),
            5 => format!("span && '[{},{})'", a * 3, a * 3 + 40),
            6 => format!("left(note, 2) = 'a' AND n > 30 OR n = {a}"),
            7 => format!("id > {} AND n < {b}", literal(&self.table.random_key(self.rng)[0].1)),
            _ => format!("({}) OR ({})", self.one_row(), self.one_row()),
        }
    }

    fn new_rows(&mut self) -> Vec<Vec<Field>> {
        let draws_key = self.table.key == Key::Identity && self.rng.bool();
        let count = pick(self.rng, &[1, 1, 1, 2, 3]);
        let kept = self.rng.u32(..) | self.rng.u32(..);
        let row = |_| {
            let key = if draws_key { Vec::new() } else { self.table.random_key(self.rng) };
            let required = key.len().max(1);
            let fields = self.table.row(self.rng, key).into_iter().enumerate();
            fields
                .filter(|(at, _)| *at < required || kept >> at & 1 == 1)
                .map(|(_, field)| field)
                .collect()
        };
        (0..count).map(row).collect()
    }

    fn insert(&mut self) -> String {
        let rows = self.new_rows();
        let values = join(rows.iter().map(|row| format!("({})", literals(row))), ", ");
        format!("INSERT INTO {} AS t ({}) VALUES {values}", self.target(), names(&rows[0]))
    }

    fn upsert(&mut self) -> String {
        let key = self.table.key.list("id");
        let action = match self.rng.u32(..5) {
            0 => "DO NOTHING".into(),
            1 => format!("({key}) DO NOTHING"),
            2 => format!(
                "({key}) DO UPDATE SET code = excluded.code, note = excluded.note WHERE t.n < 60"
            ),
            3 if !self.table.partitioned => "(code) DO UPDATE SET n = t.n + 1".into(),
            _ => format!("({key}) DO UPDATE SET n = t.n + excluded.n"),
        };
        format!("{} ON CONFLICT {action}{}", self.insert(), self.returning())
    }

    fn copy(&mut self) -> String {
        let rows = self.new_rows();
        let text = |(_, value): &Field| value.clone().unwrap_or(r"\N".into());
        let input = join(rows.iter().map(|row| join(row.iter().map(text), "\t") + "\n"), "");
        format!(
            "COPY {} ({}) FROM PROGRAM $$cat <<'END'\n{input}END$$",
            self.table.name,
            names(&rows[0])
        )
    }

    fn update_one(&mut self) -> String {
        let assignments = match self.rng.u32(..8) {
            0 | 1 => equalities(&self.table.random_key(self.rng), ", "),
            2 => equalities(&self.table.random_fields(self.rng), ", "),
            3 => format!("tenant = {}", self.rng.u32(1..=2)),
            4 | 5 => {
                let fields = self.table.random_fields(self.rng);
                equalities(&fields[self.rng.usize(..fields.len())..][..1], ", ")
            }
            _ => self.harmless_assignment().into(),
        };
        format!("UPDATE {} SET {assignments} WHERE {}", self.target(), self.one_row())
    }

    /// One that cannot make two rows clash.
    fn harmless_assignment(&mut self) -> &'static str {
        let choices = [
            "n = n + 1",
            "n = n - 5",
            "n = n",
            "n = DEFAULT, doc = NULL",
            "note = note || 'x'",
            "note = repeat('long', 700)",
            "tags[1] = 5",
            "(n, code) = (SELECT n / 2, NULL::int)",
        ];
        pick(self.rng, &choices)
    }

    fn update_many(&mut self) -> String {
        let (name, condition) = (&self.table.name, self.some_rows());
        // Past every value that an earlier statement can have made.
        let far = 10_000 + self.statements.len() * 2_000;
        match self.rng.u32(..8) {
            0 if self.table.key == Key::Integer => {
                format!("UPDATE {name} SET id = id + {far} WHERE id < 1000 AND ({condition})")
            }
            1 => {
                format!("UPDATE {name} SET code = code + {far} WHERE code < 1000 AND ({condition})")
            }
            2 => format!("UPDATE {name}_facade SET note = 'facade' WHERE {}", self.one_row()),
            3 => {
                let other = &self.any_table().name;
                format!(
                    "UPDATE {name} SET n = least FROM (SELECT min(n) AS least FROM {other}) o WHERE {condition}"
                )
            }
            _ => format!(
                "UPDATE {} SET {} WHERE {condition}",
                self.target(),
                self.harmless_assignment()
            ),
        }
    }

    fn delete(&mut self) -> String {
        match self.rng.u32(..8) {
            0 => format!("DELETE FROM {} WHERE {}", self.target(), self.some_rows()),
            1 => format!("DELETE FROM {}_facade WHERE {}", self.table.name, self.one_row()),
            _ => format!("DELETE FROM {} WHERE {}", self.target(), self.one_row()),
        }
    }

    fn merge(&mut self) -> String {
        let Table { name, key, .. } = self.table;
        let first = self.rng.u32(..crate::table::KEYS);
        let source = (first..first + 4).map(|number| {
            let fields = key.fields("id", number).into_iter().zip(key.types());
            let values =
                join(fields.map(|((_, value), kind)| format!("{}::{kind}", literal(&value))), ", ");
            format!("({values}, {})", self.rng.u32(..100))
        });
        let (source, ids) = (join(source, ", "), key.list("id"));
        let of = |alias| join(key.columns("id").iter().map(|id| format!("{alias}.{id}")), ", ");
        format!(
            "MERGE INTO {name} t USING (VALUES {source}) s ({ids}, n) ON ({}) = ({1}) \
             WHEN MATCHED AND s.n < 20 THEN DELETE WHEN MATCHED THEN UPDATE SET n = s.n \
             WHEN NOT MATCHED THEN INSERT ({ids}, n) VALUES ({1}, s.n)",
            of("t"),
            of("s")
        )
    }

    /// Several writes in one statement.
    fn compound(&mut self) -> String {
        let name = &self.table.name;
        match self.rng.u32(..4) {
            0 => format!("WITH gone AS ({} RETURNING n) INSERT INTO journal SELECT 'gone', n FROM gone", self.delete()),
            1 => format!("INSERT INTO journal SELECT 'seen', n FROM {name} WHERE {}", self.some_rows()),
            2 => format!(
                "DO $$ BEGIN {}; BEGIN {}; EXCEPTION WHEN integrity_constraint_violation THEN NULL; END; END $$",
                self.update_one(),
                self.insert()
            ),
            _ => format!(
                "PREPARE p (int) AS UPDATE {name} SET n = n + $1 WHERE {}; EXECUTE p(1); EXECUTE p(2); DEALLOCATE p",
                self.one_row()
            )
            .replace(" p", &format!(" p{}", self.statements.len())),
        }
    }

    fn select(&mut self) -> String {
        let Table { name, key, parent, .. } = self.table;
        let (ids, condition) = (key.list("id"), self.some_rows());
        match (self.rng.u32(..9), parent) {
            (0, _) => format!("SELECT * FROM {name} WHERE {}", self.one_row()),
            (1, _) => format!("SELECT count(*), sum(n), min(n), max(code) FROM {name}"),
            (2, _) => format!("SELECT {ids} FROM {name} ORDER BY {ids} LIMIT 7 OFFSET 2"),
            (3, _) => {
                let order = pick(self.rng, &["", "DESC", "DESC NULLS LAST"]);
                let column = pick(self.rng, &["n", "code", "id"]);
                format!("SELECT array(SELECT {column} FROM {name} ORDER BY 1 {order} LIMIT 9)")
            }
            (4, _) => {
                let lock = pick(
                    self.rng,
                    &["UPDATE", "NO KEY UPDATE NOWAIT", "SHARE SKIP LOCKED", "KEY SHARE"],
                );
                format!("SELECT * FROM {name} WHERE {condition} FOR {lock}")
            }
            (5 | 6, Some((parent, key))) => {
                let pairs = key.columns("ref").into_iter().zip(key.columns("id"));
                let on =
                    join(pairs.map(|(reference, id)| format!("c.{reference} = p.{id}")), " AND ");
                let kind = pick(self.rng, &["INNER", "LEFT", "FULL"]);
                format!(
                    "SELECT c.id, c.n, p.id, p.touches FROM {name} c {kind} JOIN {parent} p ON {on}"
                )
            }
            _ => format!("SELECT * FROM {} WHERE {condition}", self.target()),
        }
    }
}
