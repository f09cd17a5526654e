//! Postgres's own test suites, replayed on main and in a branch. Part of `make soak`.
//!
//! The suites come from the source tree in `RAMAL_POSTGRES_SOURCE`. What they expect is not used:
//! the oracle is a run of the same statements without ramal. `RAMAL_ONLY=a,b` chooses files.

#[path = "../support/mod.rs"]
mod support;

mod findings;
mod isolation;
mod regress;
mod script;

use std::path::PathBuf;

/// The tests that a suite's schedule names, in its order, and their directory.
fn scheduled(suite: &str, schedule: &str) -> (PathBuf, Vec<String>) {
    let source = std::env::var("RAMAL_POSTGRES_SOURCE").expect("run this through `make soak`");
    let directory = PathBuf::from(source).join("src/test").join(suite);
    let schedule = std::fs::read_to_string(directory.join(schedule)).unwrap();
    let names = schedule
        .lines()
        .filter_map(|line| line.strip_prefix("test:"))
        .flat_map(str::split_whitespace);
    let only = std::env::var("RAMAL_ONLY").ok();
    let chosen =
        |name: &&str| only.as_ref().is_none_or(|only| only.split(',').any(|word| word == *name));
    (directory, names.filter(chosen).map(String::from).collect())
}
