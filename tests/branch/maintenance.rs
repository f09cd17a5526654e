//! Work on indexes, beside the branches that are using them.

use crate::support::Session;
use crate::{CREDITS, shop};

fn index_of(main: &mut Session, store: &str) -> String {
    main.value(&format!(
        "SELECT oid::regclass FROM pg_class WHERE relname LIKE 'customer%{store}_key'"
    ))
}

#[test]
fn a_write_reaches_the_index_that_a_concurrent_reindex_has_just_swapped_in() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");
    branch.run("BEGIN; SELECT count(*) FROM customer");
    let index = index_of(&mut main, "twin");
    let reindex = main.spawn_blocked(&format!("REINDEX INDEX CONCURRENTLY {index}"));
    branch.run("UPDATE customer SET credit = 2 WHERE id = 2; COMMIT");
    let (mut main, _) = reindex.succeeds();
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:1 2:2 3:100");
}
