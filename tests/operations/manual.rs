//! The SQL in the README and the guides runs as written. docs/development.md has the conventions.

use std::path::Path;

use crate::support::{Cluster, Server, scratch_directory};

/// A page's `sql` blocks and its hidden set-up, in order.
fn script(page: &str) -> String {
    let mut script = String::new();
    let mut inside = false;
    for line in page.lines() {
        match line.trim() {
            "```sql" | "<!-- setup" => inside = true,
            "```" | "-->" => inside = false,
            _ if inside => script += &format!("{line}\n"),
            _ => {}
        }
    }
    script
}

/// What is wrong with a page: errors that it does not announce, and announced ones that never come.
fn problems(script: &str) -> Option<String> {
    let cluster = Cluster::new(&[]);
    let db = cluster.plain_database();
    let file = scratch_directory().join("page.sql");
    std::fs::write(&file, script).unwrap();
    let result =
        db.command("psql").args(["-X", "--echo-errors", "--file"]).arg(file).output().unwrap();
    let printed = String::from_utf8_lossy(&result.stderr);

    let message = |line: &str| {
        line.split_once("ERROR:").map(|(_, text)| text.split('…').next().unwrap().trim().to_owned())
    };
    let announced: Vec<_> = script
        .lines()
        .filter(|line| line.trim().starts_with("-- ERROR:"))
        .filter_map(message)
        .collect();
    let raised: Vec<_> = printed.lines().filter_map(message).collect();
    let agree = announced.len() == raised.len()
        && raised.iter().zip(&announced).all(|(error, start)| error.starts_with(start));
    let fine = agree && result.status.success() && !printed.contains(": error: ");
    (!fine).then(|| format!("announced: {announced:#?}\n{printed}"))
}

#[test]
fn a_page_fails_for_any_error_but_the_announced_ones() {
    assert_eq!(
        problems(&script(
            "```sql\nSELECT 1 / 0;\n-- ERROR:  division …\n```\n```sql skip\nnonsense;\n```"
        )),
        None
    );
    assert!(problems(&script("```sql\nSELECT 1 / 0;\n```")).is_some());
}

#[test]
fn the_sql_of_every_page_runs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = root
        .join("docs")
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([root.join("README.md")]);
    let pages = pages.filter(|page| page.extension().is_some_and(|extension| extension == "md"));
    let scripts = pages.map(|page| (script(&std::fs::read_to_string(&page).unwrap()), page));
    let scripts: Vec<_> = scripts.filter(|(script, _)| !script.is_empty()).collect();
    assert!(scripts.iter().any(|(_, page)| page.ends_with("README.md")));
    let failures: Vec<_> = scripts
        .iter()
        .filter_map(|(script, page)| Some(format!("{}: {}", page.display(), problems(script)?)))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_demo_tells_its_story() {
    let db = Server::shared().plain_database();
    let tour = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/demo/tour.sql");
    let result = db.command("psql").args(["-X", "--file", tour]).output().unwrap();
    let (printed, errors) =
        (String::from_utf8_lossy(&result.stdout), String::from_utf8_lossy(&result.stderr));
    assert!(result.status.success() && errors.contains("ERROR:  stale"), "{printed}{errors}");
    let commuter: Vec<_> =
        printed.lines().filter(|line| line.contains(r#""bike": "Commuter""#)).collect();
    let facts: Vec<_> =
        commuter.iter().map(|line| (line.contains("521"), line.contains("Norte"))).collect();
    assert_eq!(facts, [(false, true), (true, false), (true, false)], "{printed}");
    assert_eq!(db.session().value("SELECT cost, in_stock FROM part WHERE id = 4"), "66.00|13");
}

#[test]
fn the_first_step_says_to_preload_the_library() {
    let cluster = Cluster::new(&["shared_preload_libraries = ''"]);
    let error = cluster.session().fails("55000", "CREATE EXTENSION ramal");
    assert!(
        error.hint.contains("shared_preload_libraries") && error.hint.contains("restart"),
        "{error}"
    );
}
