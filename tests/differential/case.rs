//! One case: a schema and statements, and all that is checked of them.

use std::fmt;

use crate::schema::{SHARED_TABLES, random_setup, random_tables};
use crate::statements::{Statement, random_statements};
use crate::support::{Cluster, Database, Outcome, Rng, Session, SqlError};
use crate::table::pick;

const GRANTS: &str = "GRANT ALL ON ALL TABLES IN SCHEMA public TO app; GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO app";
const TENANT: &str = "SET app.tenant = 1";
const TABLES: &str = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' ORDER BY 1";

#[derive(Clone)]
pub struct Case {
    pub setup: Vec<String>,
    pub statements: Vec<Statement>,
    /// The statements that merge the branch, by one way or another.
    pub landing: &'static [&'static str],
    pub has_summaries: bool,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub statements: usize,
    pub writes: usize,
    pub errors: usize,
    pub merged_rows: usize,
}

pub struct Failure {
    /// Stays the same while a case shrinks.
    pub kind: String,
    pub evidence: String,
}

impl Failure {
    /// Postgres checks a row's foreign keys again only if the same transaction wrote it before, as in a replay.
    /// If the statement also deletes or rekeys the row's ancestor, that check can come before the cascade.
    fn is_a_check_before_a_cascade(&self) -> bool {
        let resource =
            self.evidence.split(r#""resource":""#).nth(1).and_then(|rest| rest.split('"').next());
        resource.is_some_and(|table| {
            let in_own_table = format!(r#"is not present in table \"{table}\""#);
            [r#""type":"update""#, &in_own_table].iter().all(|part| self.evidence.contains(part))
        })
    }
}

impl Case {
    pub fn random(rng: &mut Rng) -> Self {
        let tables = random_tables(rng);
        let merge: &[&str] = &["SELECT ramal_merge('b')"];
        let fork = &[
            "SELECT ramal_fork('b', 'f', enter => false)",
            "SELECT ramal_discard('b')",
            "SELECT ramal_merge('f')",
        ];
        let rebase = &["SELECT ramal_rebase('b')", "SELECT ramal_merge('b')"];
        Self {
            setup: random_setup(rng, &tables),
            statements: random_statements(rng, &tables, 120),
            landing: pick(rng, &[merge, merge, merge, fork, rebase]),
            has_summaries: pick(rng, &[false, true]),
        }
    }

    pub fn check(&self, cluster: &Cluster, tally: &mut Tally) -> Result<(), Failure> {
        cluster.wait_until_ready();
        let (live, copy) = (cluster.database(), cluster.plain_database());
        let (mut main, mut plain) = (self.set_up(&live)?, self.set_up(&copy)?);
        main.run("CREATE SCHEMA probe; CREATE EXTENSION pageinspect SCHEMA probe");
        let (first_rows, first_tuples) = (rows(&mut main)?, tuples(&mut main)?);

        let mut branch = live.session();
        must(&mut branch, TENANT)?;
        must(&mut branch, self.begin())?;
        plain.run(TENANT);
        for statement in &self.statements {
            compare(statement, &mut branch, &mut plain, tally)?;
        }
        for session in [&mut branch, &mut plain] {
            must(session, "ROLLBACK")?;
            must(session, "RESET ROLE")?;
        }

        let last_rows = rows(&mut plain)?;
        same("the branch differs from the copy", &rows(&mut branch)?, &last_rows)?;
        same("main was touched", &tuples(&mut main)?, &first_tuples)?;
        check_diff(&mut main, &first_rows, &last_rows)?;
        for sql in self.landing {
            match must(&mut main, sql) {
                Err(failure) if failure.is_a_check_before_a_cascade() => {
                    return same("a failed merge wrote", &rows(&mut main)?, &first_rows);
                }
                outcome => outcome?,
            };
        }
        tally.merged_rows += without(&last_rows, &first_rows).len();
        same("after the merge, main differs from the copy", &rows(&mut main)?, &last_rows)
    }

    /// As `app`, so that both roles may use it. Few cases are long enough to earn a summary of the shadows.
    fn begin(&self) -> &'static str {
        match self.has_summaries {
            true => {
                "SET ramal.faults = eager_summaries; SET ROLE app; SELECT ramal_begin('b'); RESET ROLE"
            }
            false => "SET ROLE app; SELECT ramal_begin('b'); RESET ROLE",
        }
    }

    fn set_up(&self, database: &Database) -> Result<Session, Failure> {
        let mut session = database.session();
        let setup = self.setup.iter().map(String::as_str);
        // Once vacuumed, a page has nothing that a reader would prune.
        for sql in [SHARED_TABLES].into_iter().chain(setup).chain([GRANTS]) {
            must(&mut session, sql)?;
        }
        let tables = session.rows(TABLES).join(", ");
        must(&mut session, &format!("VACUUM {tables}"))?;
        Ok(session)
    }
}

fn compare(
    statement: &Statement,
    branch: &mut Session,
    plain: &mut Session,
    tally: &mut Tally,
) -> Result<(), Failure> {
    let (actual, expected) = (execute(branch, statement), execute(plain, statement));
    tally.statements += 1;
    let agree = match (&actual, &expected) {
        (Ok(actual), Ok(expected)) => {
            let reads = ["SELECT", "FETCH"].iter().any(|verb| statement.sql.starts_with(verb));
            tally.writes += usize::from(!reads && expected.count > 0);
            actual == expected
        }
        (Err(actual), Err(expected)) => {
            tally.errors += 1;
            assert!(!expected.code.starts_with("426"), "{}\n{expected}", statement.sql);
            let violation = |error: &SqlError| {
                ["23", "44", "42501"].iter().any(|class| error.code.starts_with(class))
            };
            let texts = |error: &SqlError| {
                // Of several rows that exclude a new one, Postgres names the first that it meets.
                let detail = error.detail.split("conflicts with existing key").next().unwrap();
                [error.code.clone(), error.message.clone(), detail.to_owned()]
            };
            texts(actual) == texts(expected)
                || !statement.fixed_order && violation(actual) && violation(expected)
        }
        _ => false,
    };
    if agree {
        return Ok(());
    }
    let code = |result: &Result<Outcome, SqlError>| {
        result.as_ref().map_or_else(|error| error.code.clone(), |_| "rows".into())
    };
    let show = |result: &Result<Outcome, SqlError>| match result {
        Ok(outcome) => format!("count {}\n{}", outcome.count, excerpt(&outcome.lines())),
        Err(error) => error.to_string(),
    };
    Err(Failure {
        kind: format!("{} in the branch, {} on the copy", code(&actual), code(&expected)),
        evidence: format!(
            "{}\n-- branch: {}\n-- copy: {}",
            statement.sql,
            show(&actual),
            show(&expected)
        ),
    })
}

/// Rows come back sorted. A statement that tests an order returns it as an array, or by FETCH.
fn execute(session: &mut Session, statement: &Statement) -> Result<Outcome, SqlError> {
    let mut outcome = session.try_run(&statement.sql)?;
    if !statement.sql.starts_with("FETCH") {
        outcome.rows.sort();
    }
    Ok(outcome)
}

/// The diff must be what a subtraction of the copy's rows gives.
fn check_diff(
    main: &mut Session,
    first_rows: &[String],
    last_rows: &[String],
) -> Result<(), Failure> {
    // As JSON, a NULL that became JSON's null has not changed.
    let listed = "relation::text LIKE 't%' AND before IS DISTINCT FROM after";
    for (image, from, less) in [("before", first_rows, last_rows), ("after", last_rows, first_rows)]
    {
        let sql =
            format!("SELECT {image} FROM ramal_diff('b') WHERE {image} IS NOT NULL AND {listed}");
        let rows = without(from, less);
        let keyed = rows.iter().filter(|row| row.starts_with('t'));
        let expected: Vec<_> = keyed.map(|row| row.split_once('|').unwrap().1.to_owned()).collect();
        same(&format!("the diff's {image} is wrong"), &must(main, &sql)?, &expected)?;
    }
    Ok(())
}

/// Every row of every table, less the key that a replay draws anew.
fn rows(session: &mut Session) -> Result<Vec<String>, Failure> {
    each_table(session, |table| {
        let drawn_key = if table == "audit" { "id" } else { "" };
        format!("SELECT '{table}', to_jsonb(t) - '{drawn_key}' FROM ONLY {table} t")
    })
}

/// Every tuple on every page, so that a lock or a write that was rolled back shows too.
fn tuples(session: &mut Session) -> Result<Vec<String>, Failure> {
    each_table(session, |table| {
        format!(
            "SELECT '{table}', page, lp, t_xmin, t_xmax, t_ctid, md5(t_data)
             FROM generate_series(0, pg_relation_size('{table}') / 8192 - 1) page,
                  probe.heap_page_items(probe.get_raw_page('{table}', page))"
        )
    })
}

fn each_table(
    session: &mut Session,
    query: impl Fn(&str) -> String,
) -> Result<Vec<String>, Failure> {
    let queries: Vec<_> = must(session, TABLES)?.iter().map(|table| query(table)).collect();
    must(session, &queries.join(";"))
}

fn must(session: &mut Session, sql: &str) -> Result<Vec<String>, Failure> {
    session.try_run(sql).map(|outcome| outcome.lines()).map_err(|error| Failure {
        kind: format!("{} from {}", error.code, sql.chars().take(20).collect::<String>()),
        evidence: format!("{sql}\n{error}"),
    })
}

fn same(kind: &str, actual: &[String], expected: &[String]) -> Result<(), Failure> {
    let (extra, missing) = (without(actual, expected), without(expected, actual));
    if extra.is_empty() && missing.is_empty() {
        return Ok(());
    }
    let evidence = format!("-- extra:\n{}\n-- missing:\n{}", excerpt(&extra), excerpt(&missing));
    Err(Failure { kind: kind.into(), evidence })
}

/// Subtraction that counts duplicates.
fn without(rows: &[String], others: &[String]) -> Vec<String> {
    let mut rest = rows.to_vec();
    for other in others {
        if let Some(at) = rest.iter().position(|row| row == other) {
            rest.remove(at);
        }
    }
    rest
}

fn excerpt(rows: &[String]) -> String {
    let shown = rows.iter().take(12).map(|row| row.chars().take(500).collect::<String>());
    shown.collect::<Vec<_>>().join("\n")
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}\n{}", self.kind, self.evidence)
    }
}

/// A script for psql.
impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            formatter,
            "CREATE EXTENSION ramal; CREATE ROLE app IN ROLE pg_execute_server_program;{SHARED_TABLES};"
        )?;
        for sql in self.setup.iter().map(String::as_str).chain([GRANTS, TENANT, self.begin()]) {
            writeln!(formatter, "{sql};")?;
        }
        for Statement { sql, .. } in &self.statements {
            writeln!(formatter, "{sql};")?;
        }
        writeln!(
            formatter,
            "ROLLBACK; RESET ROLE; SELECT ramal_checkout('main');\n{};",
            self.landing.join("; ")
        )
    }
}
