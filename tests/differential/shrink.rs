//! Cuts a failing case down to what it needs in order to fail in the same way.

use std::time::{Duration, Instant};

use crate::case::{Case, Failure, Tally};
use crate::support::Cluster;

const BUDGET: Duration = Duration::from_secs(45);

pub fn shrink(cluster: &Cluster, case: Case, failure: Failure) -> (Case, Failure) {
    let deadline = Instant::now() + BUDGET;
    let mut smallest = (case, failure);
    remove_parts(cluster, &mut smallest, deadline, |case| &mut case.statements);
    remove_parts(cluster, &mut smallest, deadline, |case| &mut case.setup);
    smallest
}

/// Tries without ever smaller runs of one of the case's lists, from its end.
fn remove_parts<T>(
    cluster: &Cluster,
    (case, failure): &mut (Case, Failure),
    deadline: Instant,
    list: fn(&mut Case) -> &mut Vec<T>,
) {
    let mut length = list(case).len();
    while length > 1 {
        length = length.min(list(case).len()).div_ceil(2);
        let mut end = list(case).len();
        while end > 0 && Instant::now() < deadline {
            let start = end.saturating_sub(length);
            let mut smaller = case.clone();
            list(&mut smaller).drain(start..end);
            match smaller.check(cluster, &mut Tally::default()) {
                Err(again) if again.kind == failure.kind => (*case, *failure) = (smaller, again),
                _ => {}
            }
            end = start;
        }
    }
}
