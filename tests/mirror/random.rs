//! Random schemas under random changes and DDL: the graph always ends equal to the tables.

use std::collections::BTreeMap;

use crate::fixture::{Mirror, TOASTED};
use crate::support::{Rng, for_each_seed};

/// Few, so that rows collide, match and trade keys.
const VALUES: u32 = 7;

/// A type, and its value number `#`.
const KEY_TYPES: [(&str, &str); 8] = [
    ("int", "#"),
    ("bigint", "9007199254740990 + #"),
    ("text", "'k' || #"),
    ("uuid", "md5('#')::uuid"),
    ("numeric", "# + 0.50"),
    ("date", "'2020-01-01'::date + #"),
    ("timestamptz", "'2020-01-01 00:00:00.000001+02'::timestamptz + '# microseconds'"),
    ("bytea", "'\\x000#'::bytea"),
];

#[derive(Clone)]
struct Column {
    name: String,
    kind: usize,
    is_nullable: bool,
}

#[derive(Clone)]
struct Table {
    name: String,
    key: Vec<Column>,
    others: Vec<Column>,
    has_unique: bool,
    is_partitioned: bool,
}

struct World<'a> {
    rng: &'a mut Rng,
    tables: Vec<Table>,
    /// The statements that add each foreign key, with its table and name.
    foreign_keys: Vec<(usize, String, usize, String)>,
    serial: u32,
}

fn list(columns: &[Column]) -> String {
    columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
}

impl World<'_> {
    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())].clone()
    }

    fn fresh(&mut self, stem: &str) -> String {
        self.serial += 1;
        format!("{stem}{}", self.serial)
    }

    fn value(&mut self, column: &Column) -> String {
        let is_null = column.is_nullable && self.rng.u8(..4) == 0;
        if is_null {
            "NULL".into()
        } else {
            KEY_TYPES[column.kind].1.replace('#', &self.rng.u32(..VALUES).to_string())
        }
    }

    fn body(&mut self) -> String {
        self.pick(&["NULL".into(), "'short'".into(), format!("{TOASTED} || {}", self.serial)])
    }

    /// Columns that can hold a key of `parent`, and the rest of the constraint.
    fn reference(&mut self, child: usize, parent: usize, is_nullable: bool) -> Vec<Column> {
        let table = self.tables[parent].clone();
        let target = if table.has_unique && self.rng.u8(..3) == 0 {
            table.others[..1].to_vec()
        } else {
            table.key
        };
        let stem = self.fresh("f");
        let columns: Vec<_> = (target.iter().enumerate())
            .map(|(index, to)| Column {
                name: format!("{stem}_{index}_id"),
                kind: to.kind,
                is_nullable,
            })
            .collect();
        let actions = [
            "ON UPDATE CASCADE ON DELETE CASCADE",
            "DEFERRABLE INITIALLY DEFERRED",
            "ON UPDATE CASCADE ON DELETE SET NULL",
        ];
        let action = self.pick(&actions[..if is_nullable { 3 } else { 2 }]);
        let text =
            format!("FOREIGN KEY ({}) REFERENCES @ ({}) {action}", list(&columns), list(&target));
        self.foreign_keys.push((child, stem, parent, text));
        columns
    }

    fn add_key(
        &self,
        (child, name, parent, text): &(usize, String, usize, String),
        suffix: &str,
    ) -> String {
        let text = text.replace('@', &self.tables[*parent].name);
        format!("ALTER TABLE {} ADD CONSTRAINT {name} {text} {suffix}", self.tables[*child].name)
    }

    fn schema(&mut self) -> String {
        let entities = self.rng.usize(2..5);
        for _ in 0..entities {
            let column = |rng: &mut Rng, name: &str| Column {
                name: name.into(),
                kind: rng.usize(..KEY_TYPES.len()),
                is_nullable: name == "u",
            };
            let key = ["a", "b"][..self.rng.usize(1..=2)]
                .iter()
                .map(|name| column(self.rng, name))
                .collect();
            let (others, is_partitioned) = (vec![column(self.rng, "u")], self.rng.u8(..4) == 0);
            let name = self.fresh("t");
            self.tables.push(Table {
                name,
                key,
                others,
                has_unique: !is_partitioned,
                is_partitioned,
            });
        }
        for _ in 0..self.rng.usize(2..7) {
            let (child, parent) = (self.rng.usize(..entities), self.rng.usize(..entities));
            let columns = self.reference(child, parent, true);
            self.tables[child].others.extend(columns);
        }
        // Join tables, and tables whose whole key is one foreign key.
        for index in entities..entities + self.rng.usize(1..3) {
            let parents: Vec<usize> =
                (0..self.pick(&[1, 2, 2, 2])).map(|_| self.rng.usize(..entities)).collect();
            let key = parents
                .into_iter()
                .flat_map(|parent| self.reference(index, parent, false))
                .collect();
            let (name, others) =
                (self.fresh("j"), vec![Column { name: "u".into(), kind: 4, is_nullable: true }]);
            self.tables.push(Table { name, key, others, has_unique: false, is_partitioned: false });
        }
        let mut script = Vec::new();
        for table in self.tables.clone() {
            let (name, key) = (&table.name, list(&table.key));
            let columns = table
                .key
                .iter()
                .chain(&table.others)
                .map(|c| format!("{} {}, ", c.name, KEY_TYPES[c.kind].0));
            let unique = if table.has_unique { ", UNIQUE (u)" } else { "" };
            let split = if table.is_partitioned { "PARTITION BY HASH (a)" } else { "" };
            script.push(format!(
                "CREATE TABLE {name} ({}body text, PRIMARY KEY ({key}){unique}) {split}",
                columns.collect::<String>()
            ));
            let leaf = |n| {
                format!(
                    "CREATE TABLE {name}_{n} PARTITION OF {name} FOR VALUES WITH (MODULUS 2, REMAINDER {n})"
                )
            };
            script.extend((0..2).filter(|_| table.is_partitioned).map(leaf));
            script.extend(
                (self.rng.u8(..5) == 0)
                    .then(|| format!("ALTER TABLE {name} REPLICA IDENTITY FULL")),
            );
        }
        script.extend(self.foreign_keys.iter().map(|key| self.add_key(key, "")));
        script.join(";\n")
    }

    fn change(&mut self) -> (&'static str, String) {
        let table = self.pick(&self.tables.clone());
        let all = [table.key.clone(), table.others.clone()].concat();
        let (name, key) = (&table.name, self.pick(&table.key));
        let filter = format!("WHERE {} = {}", key.name, self.value(&key));
        match self.rng.u8(..40) {
            0..18 => {
                let values: Vec<String> = all.iter().map(|column| self.value(column)).collect();
                (
                    "insert",
                    format!(
                        "INSERT INTO {name} ({}, body) VALUES ({}, {})",
                        list(&all),
                        values.join(", "),
                        self.body()
                    ),
                )
            }
            18..26 => {
                let column = self.pick(&table.others);
                (
                    "update",
                    format!("UPDATE {name} SET {} = {} {filter}", column.name, self.value(&column)),
                )
            }
            26..28 => ("update", format!("UPDATE {name} SET body = {} {filter}", self.body())),
            28..35 => (
                "key change",
                format!("UPDATE {name} SET {} = {} {filter}", key.name, self.value(&key)),
            ),
            39 if self.rng.u8(..4) == 0 => ("truncate", format!("TRUNCATE {name} CASCADE")),
            _ => ("delete", format!("DELETE FROM {name} {filter}")),
        }
    }

    fn migration(&mut self) -> String {
        let index = self.rng.usize(..self.tables.len());
        let (name, key) = (self.tables[index].name.clone(), self.pick(&self.foreign_keys.clone()));
        let (extra, other, number) = (self.rng.u8(..2), self.rng.u8(..2), self.rng.u8(..));
        let child = self.tables[key.0].name.clone();
        match self.rng.u8(..16) {
            0 | 1 => format!("ALTER TABLE {name} ADD x{extra} int DEFAULT {number}"),
            2 => format!("ALTER TABLE {name} DROP x{extra}"),
            3 => format!("ALTER TABLE {name} RENAME x{extra} TO x{other}"),
            4 => format!(
                "ALTER TABLE {name} ALTER x{extra} TYPE {} USING {number}",
                self.pick(&["int", "text", "numeric"])
            ),
            5 => format!("ALTER TABLE {name} ALTER body TYPE text USING left(body, 3) || {number}"),
            6 => format!("ALTER TABLE {child} DROP CONSTRAINT {}", key.1),
            7 => self.add_key(&key, "NOT VALID"),
            8 => format!(
                "SELECT ramal_mirror_edge('{child}', '{}', {})",
                key.1,
                self.pick(&["NULL", "'E1'", "'E2'"])
            ),
            9 if index > 0 => format!("SELECT ramal_unmirror('{name}')"),
            9 | 10 => map(&name),
            11 => format!(
                "SELECT ramal_mirror('{name}', on_truncate => 'mirror', skip => '{}')",
                self.pick(&["{body}", "{u}", "{}"])
            ),
            12 => format!("SELECT ramal_resync({})", self.pick(&["".into(), format!("'{name}'")])),
            13 => format!(
                "SELECT ramal_mirror('{name}', on_truncate => 'mirror', label => 'L{extra}')"
            ),
            14 => format!("VACUUM FULL {name}"),
            _ => {
                self.tables[index].name = self.fresh("r");
                format!("ALTER TABLE {name} RENAME TO {}", self.tables[index].name)
            }
        }
    }
}

fn map(table: &str) -> String {
    format!("SELECT ramal_mirror('{table}', on_truncate => 'mirror')")
}

/// Prints as it goes, which shows when the test fails.
fn attempt(m: &mut Mirror, sql: &str) -> Option<u64> {
    let count = m.pg.client.execute(sql, &[]).ok();
    if count.is_some() && !sql.contains("SAVEPOINT") {
        println!("{};", sql.replace(TOASTED, ":toasted"));
    }
    count
}

fn transaction(m: &mut Mirror, world: &mut World, tally: &mut BTreeMap<&str, u64>) {
    attempt(m, "BEGIN");
    // With foreign keys unchecked, as in a bulk load, children lose and find their parents.
    if world.rng.u8(..3) == 0 {
        attempt(m, "SET LOCAL session_replication_role = replica");
    }
    let mut done = Vec::new();
    for _ in 0..world.rng.usize(1..14) {
        let (kind, sql) = world.change();
        attempt(m, "SAVEPOINT s");
        match attempt(m, &sql) {
            Some(count) if world.rng.u8(..10) > 0 => {
                done.push((kind, count.max((kind == "truncate").into())))
            }
            undone => {
                _ = attempt(
                    m,
                    if undone.is_some() { "ROLLBACK TO s" } else { "ROLLBACK TO SAVEPOINT s" },
                )
            }
        }
    }
    if attempt(m, "COMMIT").is_some() {
        done.into_iter().for_each(|(kind, count)| *tally.entry(kind).or_default() += count);
    }
}

fn run(migrates: bool, quick: u64, soak: u64) {
    let mut tally = BTreeMap::new();
    for_each_seed(quick, soak, |rng| {
        let mut world = World { rng, tables: Vec::new(), foreign_keys: Vec::new(), serial: 0 };
        let schema = world.schema();
        println!("-- a new database\n{schema};");
        let mut m = Mirror::unmapped(&schema);
        (0..10).for_each(|_| transaction(&mut m, &mut world, &mut tally));
        world.tables.iter().for_each(|table| assert!(attempt(&mut m, &map(&table.name)).is_some()));
        for _ in 0..4 {
            // Now and then the worker finds a backlog, and folds it.
            let worker = m.status("pid").parse().ok().filter(|_| !migrates && world.rng.bool());
            let paused = worker.and_then(|pid| crate::support::pause_worker(&mut m.pg, pid));
            for _ in 0..25 {
                transaction(&mut m, &mut world, &mut tally);
                if migrates && world.rng.u8(..5) == 0 {
                    *tally.entry("migration").or_default() +=
                        u64::from(attempt(&mut m, &world.migration()).is_some());
                }
            }
            drop(paused);
            m.check();
            *tally.entry("edge").or_default() += m.graph.count("()-->()");
        }
        assert_eq!(m.verify(), [""; 0]);
    });
    let kinds = ["insert", "update", "key change", "delete", "edge"]
        .into_iter()
        .chain(migrates.then_some("migration"));
    kinds.for_each(|kind| {
        assert!(tally.get(kind).is_some_and(|&count| count > 0), "no {kind} in {tally:?}")
    });
}

#[test]
fn the_graph_equals_the_tables_after_random_changes() {
    run(false, 5, 300);
}

#[test]
fn the_graph_equals_the_tables_after_random_changes_and_migrations() {
    run(true, 4, 300);
}
