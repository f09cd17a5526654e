//! The isolation specs, with all sessions in one branch, which is merged after each permutation.

use std::path::Path;
use std::process::Command;

use crate::findings::{Findings, refusal};
use crate::script::words;
use crate::support::{Cluster, Database, output, scratch_directory};

/// A spec with one of these in a step is about DDL or the server itself.
const NOT_DML: &str = "alter drop reindex cluster truncate grant revoke vacuum analyze notify listen \
    statement_timeout pg_stat_force_next_flush concurrently temp temporary";

/// A spec as runs of keywords and names, each with the SQL in braces that follows it.
struct Spec {
    blocks: Vec<(String, String)>,
    permutations: String,
}

#[test]
#[ignore = "part of make soak"]
fn isolation_specs_go_the_same_way_in_a_branch() {
    let (suite, names) = crate::scheduled("isolation", "isolation_schedule");
    let cluster = Cluster::new(&["autovacuum = off", "jit = off"]);
    let mut findings = Findings::new("isolation");
    for name in names {
        let spec = Spec::parse(
            &std::fs::read_to_string(suite.join(format!("specs/{name}.spec"))).unwrap(),
        );
        if spec.is_about_dml() {
            compare(&cluster, &name, &spec, &mut findings);
            assert_eq!(cluster.crashes(), [""; 0], "in {name}");
        }
    }
    findings.conclude(550);
}

fn compare(cluster: &Cluster, name: &str, spec: &Spec, findings: &mut Findings) {
    let file = scratch_directory().join("spec");
    std::fs::write(&file, spec.rewritten()).unwrap();
    let db = cluster.database();
    let (actual, expected) =
        (permutations(&db, &file), permutations(&cluster.plain_database(), &file));
    assert!(
        !expected.is_empty() && !expected.concat().contains("setup failed"),
        "{name}: {expected:?}"
    );
    let mut session = db.session();
    for (at, expected) in expected.iter().enumerate() {
        let (steps, actual) =
            (expected.lines().next().unwrap(), actual.get(at).map_or("", String::as_str));
        if let Some(refusal) = refusal(actual) {
            findings.refused(refusal);
            continue;
        }
        findings.compared += 1;
        if actual != expected {
            let same = actual.lines().zip(expected.lines()).take_while(|(a, b)| a == b).count();
            let around = |text: &str| {
                text.lines().skip(same.saturating_sub(3)).take(14).collect::<Vec<_>>().join("\n")
            };
            findings.differs(
                name,
                steps,
                &format!(
                    "-- in the branch:\n{}\n-- without ramal:\n{}",
                    around(actual),
                    around(expected)
                ),
            );
        }
        for problem in
            session.rows(&format!("SELECT problem FROM replay.merges WHERE permutation = {at} + 1"))
        {
            findings.merges += 1;
            if problem != "NULL" {
                findings.differs(name, &format!("the merge after{steps}"), &problem);
            }
        }
    }
}

/// What Postgres's own tester prints for each permutation, with the rows of each result sorted.
fn permutations(db: &Database, spec: &Path) -> Vec<String> {
    db.session().run(concat!(include_str!("rows_of.sql"), include_str!("isolation.sql")));
    let pgxs = output(Command::new(std::env::var("PG_CONFIG").unwrap()).arg("--pgxs"));
    let tester = Path::new(pgxs.trim()).parent().unwrap().join("../test/isolation/isolationtester");
    let mut shell = db.command("sh");
    shell
        .env("PGISOLATIONTIMEOUT", "20")
        .env("PG_TEST_TIMEOUT_DEFAULT", "10")
        .env("PGAPPNAME", "isolation/spec");
    let printed = output(shell.args(["-c", r#""$0" "" <"$1" 2>&1; true"#]).arg(tester).arg(spec));
    printed.split("starting permutation:").skip(1).map(sort_results).collect()
}

fn sort_results(printed: &str) -> String {
    let mut lines: Vec<_> = printed.trim_end().lines().collect();
    for end in 0..lines.len() {
        if let Some(Ok(count)) = lines[end]
            .strip_prefix('(')
            .and_then(|rest| rest.strip_suffix(" rows)"))
            .map(str::parse::<usize>)
        {
            lines[end.saturating_sub(count)..end].sort_unstable();
        }
    }
    lines.join("\n")
}

impl Spec {
    fn parse(text: &str) -> Self {
        let (mut blocks, mut head, mut rest) = (Vec::new(), String::new(), text);
        while let Some(at) = rest.find(['#', '{']) {
            head += &rest[..at];
            if let Some(block) = rest[at..].strip_prefix('{') {
                let (sql, after) = block.split_once('}').unwrap();
                blocks.push((std::mem::take(&mut head), sql.to_owned()));
                rest = after;
            } else {
                rest = rest[at..].trim_start_matches(|c| c != '\n');
            }
        }
        Self { blocks, permutations: head + rest }
    }

    fn is_about_dml(&self) -> bool {
        let mut steps =
            self.blocks.iter().filter(|(head, _)| words(head).any(|word| word == "step"));
        !steps
            .any(|(_, sql)| words(sql).any(|word| NOT_DML.split(' ').any(|banned| banned == word)))
    }

    /// The same spec with calls to the procedures of isolation.sql in its setups and its teardown.
    fn rewritten(&self) -> String {
        let enter = "BEGIN; CALL replay.enter('b'); COMMIT;";
        let (mut text, mut started) = (String::new(), false);
        for (head, sql) in &self.blocks {
            let tokens: Vec<_> = head.split_whitespace().collect();
            if !started && tokens[0] != "setup" {
                started = true;
                let teardown = if tokens[0] == "teardown" { sql } else { "" };
                text += &format!(
                    "setup {{ CALL replay.start() }}\nteardown {{ BEGIN; CALL replay.finish(); COMMIT; {teardown} }}\n"
                );
                if tokens[0] == "teardown" {
                    continue;
                }
            }
            // A step may create the triggers that its permutation is about.
            let sql = match words(sql).next().as_deref() {
                Some("create") if started => {
                    &format!("CALL replay.enter('main'); {sql}; CALL replay.enter('b')")
                }
                _ => sql,
            };
            text += &match tokens[..] {
                ["session", name, "setup"] => format!("session {name} setup {{ {enter} {sql} }}\n"),
                ["session", name, "step", step] => {
                    format!("session {name} setup {{ {enter} }} step {step} {{{sql}}}\n")
                }
                _ => format!("{head}{{{sql}}}\n"),
            };
        }
        text + &self.permutations
    }
}
