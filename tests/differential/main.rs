//! Random schemas and statements, run in a branch and on a plain copy without ramal.
//!
//! Postgres is the oracle: each statement must have the same outcome on both sides, main must stay
//! untouched until the merge, and after it main must equal the copy. A failing case is shrunk and
//! printed as SQL.

#[path = "../support/mod.rs"]
mod support;

mod case;
mod schema;
mod shrink;
mod statements;
mod table;

use case::{Case, Tally};
use support::{Cluster, for_each_seed};

#[test]
fn a_branch_behaves_as_a_plain_copy_and_merges_into_one() {
    let cluster = Cluster::new(&["autovacuum = off", "jit = off"]);
    cluster.session().run("CREATE ROLE app IN ROLE pg_execute_server_program");
    let mut tally = Tally::default();
    for_each_seed(30, 600, |rng| {
        let case = Case::random(rng);
        if let Err(failure) = case.check(&cluster, &mut tally) {
            let (case, failure) = shrink::shrink(&cluster, case, failure);
            panic!("{failure}\n\n{case}");
        }
    });
    println!("{tally:?}");
    assert_eq!(cluster.crashes(), [""; 0]);
    // Sides that refuse everything would agree too.
    assert!(
        tally.writes * 8 > tally.statements && tally.errors * 2 < tally.statements,
        "{tally:?}"
    );
    assert!(tally.errors > 0 && tally.merged_rows > 0, "{tally:?}");
}
