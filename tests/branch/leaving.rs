//! Where a session is after it has ended the branch that it was in.

use crate::{CREDITS, shop, status};

const CURRENT: &str = "SELECT ramal_current()";

#[test]
fn a_transaction_that_ends_its_sessions_branch_cannot_be_prepared() {
    let (db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 0 WHERE id = 1");
    let prepare = format!("PREPARE TRANSACTION '{}'", db.name);
    for end in ["ramal_merge", "ramal_discard", "ramal_propose"] {
        branch.run(&format!("BEGIN; SAVEPOINT s; SELECT {end}('b'); RELEASE s"));
        branch.run("SAVEPOINT later; ROLLBACK TO later");
        assert!(branch.fails("0A000", &prepare).hint.contains("ramal_checkout('main')"));
        assert_eq!([branch.value(CURRENT), status(&mut main, "b")], ["b", "open"]);
    }

    branch.run(&format!("BEGIN; SAVEPOINT s; SELECT ramal_merge('b'); ROLLBACK TO s; {prepare}"));
    main.run(&format!("ROLLBACK PREPARED '{}'", db.name));
    assert_eq!(branch.value(CURRENT), "b");

    branch
        .run(&format!("BEGIN; SELECT ramal_checkout('main'); SELECT ramal_merge('b'); {prepare}"));
    main.run(&format!("COMMIT PREPARED '{}'", db.name));
    assert_eq!(branch.value(CREDITS), "1:0 2:100 3:100");
}

#[test]
fn ending_a_branch_that_was_entered_for_one_transaction_keeps_the_sessions_own() {
    let (db, mut main, mut branch) = shop("");
    for start in
        ["BEGIN", "BEGIN; SET ramal.branch = b", "BEGIN; SET ramal.branch = b; SAVEPOINT s"]
    {
        main.run("SELECT ramal_begin('errand', enter => false)");
        branch.run(&format!(
            "{start}; SET LOCAL ramal.branch = errand; SELECT ramal_merge('errand')"
        ));
        assert_eq!(branch.value(CURRENT), "main");
        branch.run("COMMIT");
        assert_eq!(branch.value(CURRENT), "b");
    }

    main.run("BEGIN; SET LOCAL ramal.branch = b; SELECT ramal_merge('b')");
    main.run(&format!("PREPARE TRANSACTION '{}'", db.name));
    main.run(&format!("ROLLBACK PREPARED '{}'", db.name));

    branch.run("BEGIN; SET LOCAL ramal.branch = b; SELECT ramal_merge('b'); COMMIT");
    assert_eq!(branch.value(CURRENT), "main");
}
