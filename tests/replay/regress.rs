//! The regression files. Each stretch of DML between two DDL statements runs in a new branch, which
//! is then merged; every outcome, and the tables after every merge, must be as without ramal.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use crate::findings::{Findings, refusal};
use crate::script::{first_word, statements, words};
use crate::support::{Cluster, Database, Session};

/// Those that make the tables and indexes which the other files read.
const FIXTURES: [&str; 3] = ["test_setup", "create_misc", "create_index"];

/// Those that read or write tables, less the ones about the server itself.
const FILES: &str = "aggregates alter_table arrays bitmapops box brin btree_index case cluster collate \
    combocid compression constraints copy2 copydml copyselect create_am create_function_sql create_index_spgist \
    create_procedure create_table create_table_like delete domain enum equivclass fast_default foreign_key generated \
    gin gist groupingsets hash_index hash_part identity incremental_sort index_including index_including_gist \
    indexing inet inherit insert insert_conflict join jsonb limit matview memoize merge multirangetypes \
    partition_aggregate partition_join partition_prune plancache plpgsql polygon polymorphism portals portals_p2 \
    prepare privileges rangefuncs rangetypes replica_identity returning rowsecurity rowtypes rules select \
    select_distinct select_distinct_on select_having select_implicit select_into select_parallel sequence spgist \
    subselect tablesample tid tidrangescan tidscan transactions triggers truncate tsearch tsrf tuplesort \
    typed_table union updatable_views update uuid vacuum window with write_parallel";

const SEQUENCES: &str =
    "SELECT format('SELECT setval(%L, %s, %L)', format('%I.%I', schemaname, sequencename),
    coalesce(last_value, start_value), last_value IS NOT NULL) FROM pg_sequences
    WHERE schemaname NOT LIKE 'ramal%' AND schemaname NOT LIKE 'pg_temp%'";

/// A statement, or a transaction block.
struct Unit {
    statements: Range<usize>,
    branchable: bool,
}

/// What a file did without ramal. What differed between two such runs, such as a time, is left out.
#[derive(Default)]
struct Oracle {
    outcomes: Vec<Option<String>>,
    /// By unit: the statements that put the sequences where they were before it.
    sequences: Vec<String>,
    /// By the last unit of a stretch: a digest for each table.
    tables: BTreeMap<usize, BTreeSet<String>>,
}

/// A copy of the fixtures to run one file in.
struct Stage {
    session: Session,
    observer: Session,
    tables_query: String,
    _database: Database,
}

struct File<'a> {
    name: &'a str,
    statements: Vec<String>,
    units: Vec<Unit>,
    fixtures: &'a Database,
}

enum Event {
    Compared,
    Merged,
    Refused(&'static str),
    Differs(String, String),
}

#[test]
#[ignore = "part of make soak"]
fn regression_files_go_the_same_way_in_a_branch() {
    let (suite, names) = crate::scheduled("regress", "parallel_schedule");
    let cluster = Cluster::new(&["autovacuum = off", "jit = off", "statement_timeout = '2min'"]);
    let fixtures = cluster.plain_database();
    let mut session = fixtures.session();
    for statement in FIXTURES.iter().flat_map(|name| read(&suite, name)) {
        // Some are meant to fail, and some need the suite's C functions.
        let _ = session.try_run(&statement);
    }
    assert_eq!(session.number("SELECT count(*) FROM public.tenk1"), 10_000);
    drop(session);

    let mut findings = Findings::new("regress");
    for name in names.iter().filter(|name| FILES.split(' ').any(|file| *name == file)) {
        let statements = read(&suite, name);
        File { name, units: units(&statements), statements, fixtures: &fixtures }
            .replay(&mut findings);
    }
    findings.conclude(6000);
    assert_eq!(cluster.crashes(), [""; 0]);
}

fn read(suite: &Path, name: &str) -> Vec<String> {
    statements(&std::fs::read_to_string(suite.join(format!("sql/{name}.sql"))).unwrap(), suite)
}

/// The catalogs show ramal's own objects, and the contract lets system columns differ.
fn looks_inside(statement: &str) -> bool {
    let inside = ["explain", "information_schema", "ctid", "xmin", "xmax", "cmin", "cmax"];
    let harmless = ["pg_typeof", "pg_trigger_depth", "pg_catalog", "pg_sleep"];
    words(statement).any(|word| {
        let word = word.as_str();
        inside.iter().any(|start| word.starts_with(start))
            || word.starts_with("pg_") && !harmless.contains(&word)
    })
}

fn units(statements: &[String]) -> Vec<Unit> {
    let dml = "select insert update delete merge with values table copy execute call do declare fetch move close";
    let in_block = "begin start commit end rollback abort savepoint release set reset explain lock";
    let among =
        |list: &str, statement: &str| list.split(' ').any(|word| word == first_word(statement));
    let changes_role = |statement: &str| {
        among("set reset", statement)
            && words(statement).any(|word| word == "role" || word == "authorization")
    };
    let ends_block = |statement: &String| {
        among("commit end rollback abort", statement)
            && !words(statement).any(|word| word == "to" || word == "chain")
    };
    let mut units = Vec::new();
    let mut start = 0;
    while let Some(first) = statements.get(start) {
        let (length, branchable) = if among("begin start", first) {
            let end = statements[start..].iter().position(ends_block);
            let block = &statements[start..end.map_or(statements.len(), |end| start + end + 1)];
            let allowed = |s: &String| (among(dml, s) || among(in_block, s)) && !changes_role(s);
            (block.len(), end.is_some() && block.iter().all(allowed))
        } else {
            (1, among(dml, first) && !looks_inside(first))
        };
        units.push(Unit { statements: start..start + length, branchable });
        start += length;
    }
    units
}

impl Stage {
    fn new(fixtures: &Database, with_ramal: bool) -> Self {
        fixtures.server.wait_until_ready();
        let mut admin = fixtures.server.session();
        for statement in admin.rows(
            r"SELECT format('DROP ROLE %I', rolname) FROM pg_roles WHERE rolname LIKE 'regress\_%'",
        ) {
            let _ = admin.try_run(&statement);
        }
        let database = Database::create(&fixtures.server, &format!("TEMPLATE {}", fixtures.name));
        let mut observer = database.session();
        observer.run(include_str!("rows_of.sql"));
        // Some tables have an index whose expression asserts who is planning.
        observer.run("SET plpgsql.check_asserts = off");
        // SP-GiST orders equal distances at random, which two runs without ramal do not always show.
        let tables_query = format!(
            "SELECT oid::regclass, md5(replay.rows_of(oid))
             FROM pg_class WHERE relkind = 'r' AND relpersistence <> 't' AND relnamespace::regnamespace::text NOT LIKE 'ramal%'
             AND relname !~ '_ord_idx' AND oid > {}",
            observer.value("SELECT 'replay'::regnamespace::oid")
        );
        if with_ramal {
            observer.run("CREATE EXTENSION ramal SCHEMA replay");
        }
        Self { session: database.session(), observer, tables_query, _database: database }
    }

    /// With its rows and notices sorted, as their order may differ.
    fn outcome(&mut self, statement: &str) -> String {
        self.session.notices();
        let (head, mut lines) = match self.session.try_run(statement) {
            Ok(outcome) => (format!("count {}", outcome.count), outcome.lines()),
            Err(error) => {
                (format!("ERROR {}: {} {}", error.code, error.message, error.detail), Vec::new())
            }
        };
        lines.extend(self.session.notices());
        lines.sort();
        format!("{head}\n{}", lines.join("\n"))
    }

    fn tables(&mut self) -> BTreeSet<String> {
        self.observer.rows(&self.tables_query).into_iter().collect()
    }

    /// The session merges its own branch, with the role and settings that wrote it.
    fn merge(&mut self) -> Result<(), String> {
        self.session
            .try_run("SELECT replay.ramal_merge('b')")
            .map(drop)
            .map_err(|error| error.to_string())
    }
}

impl File<'_> {
    fn ends_stretch(&self, unit: usize) -> bool {
        self.units[unit].branchable && !self.units.get(unit + 1).is_some_and(|next| next.branchable)
    }

    fn without_ramal(&self) -> Oracle {
        let (mut stage, mut oracle) = (Stage::new(self.fixtures, false), Oracle::default());
        for (number, unit) in self.units.iter().enumerate() {
            let wanted = unit.branchable || number > 0 && self.ends_stretch(number - 1);
            oracle.sequences.push(if wanted {
                stage.observer.rows(SEQUENCES).join(";")
            } else {
                String::new()
            });
            for statement in &self.statements[unit.statements.clone()] {
                let outcome = stage.outcome(statement);
                oracle.outcomes.push((!looks_inside(statement)).then_some(outcome));
            }
            if self.ends_stretch(number) {
                oracle.tables.insert(number, stage.tables());
            }
        }
        oracle
    }

    /// A stretch that leaves other tables behind would spoil the rest of the file. So it is reported,
    /// and the file starts again with that stretch on main.
    fn replay(&self, findings: &mut Findings) {
        let (mut oracle, again) = (self.without_ramal(), self.without_ramal());
        for (outcome, again) in oracle.outcomes.iter_mut().zip(&again.outcomes) {
            outcome.take_if(|outcome| Some(&*outcome) != again.as_ref());
        }
        for (unit, tables) in &mut oracle.tables {
            tables.retain(|table| again.tables[unit].contains(table));
        }

        let mut on_main = BTreeSet::new();
        let mut events = BTreeMap::new();
        while let Some(spoiled) = self.with_ramal(&oracle, &on_main, &mut events) {
            on_main.insert(spoiled);
        }
        for event in events.into_values().flatten() {
            match event {
                Event::Compared => findings.compared += 1,
                Event::Merged => findings.merges += 1,
                Event::Refused(refusal) => findings.refused(refusal),
                Event::Differs(subject, evidence) => {
                    findings.differs(self.name, &subject, &evidence)
                }
            }
        }
    }

    /// Keeps what was first seen of each stretch, and returns the start of one that spoiled the tables.
    fn with_ramal(
        &self,
        oracle: &Oracle,
        on_main: &BTreeSet<usize>,
        seen: &mut BTreeMap<usize, Vec<Event>>,
    ) -> Option<usize> {
        let mut stage = Stage::new(self.fixtures, true);
        let mut start = 0;
        for stretch in self.units.chunk_by(|a, b| a.branchable == b.branchable) {
            let (units, mut events) = (start..start + stretch.len(), Vec::new());
            let mut sound = true;
            if stretch[0].branchable && !on_main.contains(&start) {
                if let Err(evidence) =
                    self.in_branch(&mut stage, oracle, units.clone(), &mut events)
                {
                    let statements =
                        stretch[0].statements.start..stretch[stretch.len() - 1].statements.end;
                    events.push(Event::Differs(
                        without_paths(&self.statements[statements].join(";\n")),
                        evidence,
                    ));
                    sound = false;
                }
            } else {
                for at in stretch.iter().flat_map(|unit| unit.statements.clone()) {
                    self.on_main(&mut stage, oracle, at, &mut events);
                }
            }
            seen.entry(start).or_insert(events);
            if !sound {
                return Some(start);
            }
            start = units.end;
        }
        None
    }

    /// A migration must succeed or fail as it does without ramal.
    fn on_main(&self, stage: &mut Stage, oracle: &Oracle, at: usize, events: &mut Vec<Event>) {
        let actual = stage.outcome(&self.statements[at]);
        let status = |outcome: &str| outcome.starts_with("ERROR").then(|| outcome[..11].to_owned());
        if let Some(expected) =
            oracle.outcomes[at].as_ref().filter(|expected| status(expected) != status(&actual))
        {
            events.push(self.difference(at, "on main", &actual, expected));
        }
    }

    fn in_branch(
        &self,
        stage: &mut Stage,
        oracle: &Oracle,
        units: Range<usize>,
        events: &mut Vec<Event>,
    ) -> Result<(), String> {
        let begin = |stage: &mut Stage| {
            stage
                .session
                .try_run("SELECT replay.ramal_begin('b')")
                .map_err(|error| error.to_string())
        };
        begin(stage)?;
        for unit in units.clone() {
            let refused = self.compare(stage, oracle, unit, events);
            if stage.session.client.is_closed() {
                return Err("the server crashed".into());
            }
            if let Some(refusal) = refused {
                events.push(Event::Refused(refusal));
                stage.outcome("ROLLBACK");
                stage.merge()?;
                stage.observer.run(&oracle.sequences[unit]);
                self.units[unit]
                    .statements
                    .clone()
                    .for_each(|at| self.on_main(stage, oracle, at, events));
                begin(stage)?;
            }
        }
        stage.merge()?;
        // A trigger that runs again draws from its sequences again.
        stage.observer.run(oracle.sequences.get(units.end).map_or("", String::as_str));
        events.push(Event::Merged);
        let tables = stage.tables();
        let wrong: Vec<_> = oracle.tables[&(units.end - 1)].difference(&tables).collect();
        if wrong.is_empty() {
            Ok(())
        } else {
            Err(format!("after the merge these differ: {wrong:?}"))
        }
    }

    /// Runs a unit in the branch, up to a documented refusal.
    fn compare(
        &self,
        stage: &mut Stage,
        oracle: &Oracle,
        unit: usize,
        events: &mut Vec<Event>,
    ) -> Option<&'static str> {
        for at in self.units[unit].statements.clone() {
            let (actual, expected) = (stage.outcome(&self.statements[at]), &oracle.outcomes[at]);
            if let Some(refusal) = actual.strip_prefix("ERROR 0A000").and_then(refusal) {
                return Some(refusal);
            }
            let Some(expected) = expected else { continue };
            events.push(Event::Compared);
            if actual != *expected {
                events.push(self.difference(at, "in the branch", &actual, expected));
            }
        }
        None
    }

    fn difference(&self, at: usize, place: &str, actual: &str, expected: &str) -> Event {
        let cut = |outcome: &str| outcome.chars().take(700).collect::<String>();
        let evidence = format!("-- {place}: {}\n-- without ramal: {}", cut(actual), cut(expected));
        Event::Differs(without_paths(&self.statements[at]), evidence)
    }
}

/// The files that COPY reads are elsewhere in each run.
fn without_paths(sql: &str) -> String {
    sql.split('\'')
        .map(|part| if part.starts_with('/') { "file" } else { part })
        .collect::<Vec<_>>()
        .join("'")
}
