//! `make bench`: each speed target beside its reference, measured in one run on a release build.
//!
//! Arguments choose the cases whose name contains one of them: `make bench ONLY="merge scan"`.

#[path = "../../tests/support/mod.rs"]
mod support;

mod branch_bulk;
mod branch_shapes;
mod branch_throughput;
mod mirror_floor;
mod mirror_shapes;
mod mirror_subject;
mod mirror_throughput;
mod pgbench;
mod report;

use report::{Case, Report};

const GROUPS: &[&[Case]] = &[
    branch_throughput::CASES,
    branch_bulk::CASES,
    branch_shapes::CASES,
    mirror_throughput::CASES,
    mirror_shapes::CASES,
];

fn main() -> std::process::ExitCode {
    let filters: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let chosen =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    let cases = GROUPS.concat();
    let names: Vec<_> = cases.iter().map(|(name, _)| *name).collect();
    assert!(names.iter().any(|name| chosen(name)), "no such case; there are: {}", names.join(", "));

    let mut report = Report::start();
    for case in cases.into_iter().filter(|(name, _)| chosen(name)) {
        report.run(case);
    }
    report.finish()
}
