//! The claim, and merges beside other sessions.

use crate::support::{Session, eventually};
use crate::{CREDITS, shop, status};

const WRITE: &str = "UPDATE customer SET credit = 0 WHERE id = 1";

/// Has the session's next merge wait, between its check and its replay, for advisory lock 1.
fn pausing(mut session: Session) -> Session {
    session.run("SET ramal.faults = 'merge_after_check=lock:1'");
    session
}

#[test]
fn a_claim_refuses_every_other_call_at_once() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    main.run("SELECT ramal_claim('b')");
    assert_eq!(status(&mut branch, "b"), "claimed");
    for call in [
        "diff", "log", "stale", "show", "fork", "discard", "merge", "claim", "release", "propose",
        "rebase", "checkout",
    ] {
        assert!(
            branch
                .fails("RM002", &format!("SELECT ramal_{call}('b')"))
                .message
                .starts_with("not_open: "),
            "{call}"
        );
    }
    branch.fails("RM002", CREDITS);
    branch.fails("RM002", WRITE);
    main.run("SELECT ramal_checkout('b')");
    assert_eq!(main.value(CREDITS), "1:0 2:100 3:100");
    main.fails("RM002", WRITE);
    main.run("SELECT ramal_claim('b'); SELECT ramal_release('b')");
    assert_eq!((status(&mut main, "b"), branch.run(WRITE)), ("open".into(), 1));
    main.run("SELECT ramal_claim('b'); SELECT ramal_merge('b')");
    assert_eq!(
        main.value(
            "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
        ),
        "0"
    );
}

#[test]
fn a_claim_waits_for_running_transactions_and_gets_their_writes() {
    let (db, main, mut branch) = shop("");
    branch.run(&format!("BEGIN; {WRITE}"));
    let mut impatient = db.session();
    impatient.fails("55P03", "SET ramal.merge_lock_timeout = '50ms'; SELECT ramal_claim('b')");
    assert_eq!(status(&mut impatient, "b"), "open");
    let merging = main.spawn_blocked(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT replayed FROM ramal_merge('b')",
    );
    impatient.fails("RM002", "SELECT ramal_merge('b')");
    branch.run("UPDATE customer SET credit = 0 WHERE id = 2; COMMIT");
    let (mut main, outcome) = merging.succeeds();
    main.run("COMMIT");
    assert_eq!((outcome.lines(), main.value(CREDITS)), (vec!["2".into()], "1:0 2:0 3:100".into()));
}

/// Begins a transaction in the session's branch, which has the use lock or a seat.
fn begin_using(session: &mut Session, is_seated: bool) {
    let before =
        if is_seated { CREDITS } else { "SELECT ramal_claim('b'); SELECT ramal_release('b')" };
    let locks = "SELECT count(*) FROM pg_locks WHERE objsubid = 29002 AND pid = pg_backend_pid()";
    // Another test can move a counter that this branch shares.
    eventually("the transaction to take that way", || {
        session.run(&format!("ROLLBACK; {before}"));
        session.run(&format!("BEGIN; {CREDITS}"));
        session.number(locks) == i64::from(!is_seated)
    });
}

#[test]
fn a_seat_keeps_a_claimant_waiting_as_the_lock_does() {
    for is_seated in [false, true] {
        let (db, mut main, mut branch) = shop("");
        let mut latecomer = db.session();
        latecomer.run(&format!("SELECT ramal_checkout('b'); {CREDITS}"));
        begin_using(&mut branch, is_seated);
        main.fails("55P03", "SET lock_timeout = '50ms'; SELECT ramal_discard('b')");
        (0..2).for_each(|_| _ = latecomer.run(CREDITS));

        let merging = main.spawn_blocked("SELECT replayed FROM ramal_merge('b')");
        latecomer.fails("RM002", CREDITS);
        branch
            .run("SAVEPOINT s; SELECT ramal_checkout('main'); SELECT FROM customer; ROLLBACK TO s");
        branch.run(&format!("SELECT ramal_checkout('b'); {WRITE}"));
        assert_eq!(branch.number("SELECT count(*) FROM ramal_diff('b')"), 1);
        assert!(merging.blocks());
        branch.run("COMMIT");
        assert_eq!(merging.succeeds().1.lines(), ["1"]);
        [branch, latecomer].iter_mut().for_each(|session| _ = session.fails("RM002", WRITE));
    }
}

#[test]
fn a_prepared_transaction_keeps_a_claimant_waiting_when_its_session_has_moved_on() {
    for (is_seated, claims_first) in [(false, false), (true, false), (true, true)] {
        let (db, main, mut branch) = shop("");
        let merge = |main: Session| main.spawn_blocked("SELECT replayed FROM ramal_merge('b')");
        let prepare = |branch: &mut Session| {
            branch.run(&format!("{WRITE}; PREPARE TRANSACTION '{}'", db.name));
            branch.run("SELECT ramal_begin('other')");
            (0..2).for_each(|_| _ = branch.run(CREDITS));
        };
        begin_using(&mut branch, is_seated);
        let merging = if claims_first {
            let merging = merge(main);
            prepare(&mut branch);
            merging
        } else {
            prepare(&mut branch);
            merge(main)
        };
        assert!(merging.blocks());
        db.session().run(&format!("COMMIT PREPARED '{}'", db.name));
        assert_eq!(merging.succeeds().1.lines(), ["1"]);
    }
}

#[test]
fn a_claimant_that_is_prepared_keeps_its_own_session_out() {
    let (db, mut main, mut branch) = shop("");
    branch.run(&format!(
        "BEGIN; SELECT ramal_rebase('b'); {CREDITS}; PREPARE TRANSACTION '{}'",
        db.name
    ));
    branch.fails("RM002", WRITE);
    main.run(&format!("ROLLBACK PREPARED '{}'", db.name));
    assert_eq!(branch.run(WRITE), 1);
}

#[test]
fn a_deadlock_with_a_seated_transaction_is_found() {
    let (_db, mut main, mut branch) = shop("");
    begin_using(&mut branch, true);
    main.run("BEGIN; SET deadlock_timeout = '200ms'; SELECT pg_advisory_xact_lock(7)");
    let waiting =
        branch.spawn_blocked("SET deadlock_timeout = '1min'; SELECT pg_advisory_xact_lock(7)");
    main.fails("40P01", "SELECT ramal_merge('b')");
    waiting.succeeds();
}

#[test]
fn a_claim_ends_with_any_failure_and_with_death() {
    let (db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    main.run("UPDATE customer SET name = 'x'");
    for (code, merge) in [("RM003", "'b'"), ("22023", "'b', mode => 'x'")] {
        main.run("SELECT ramal_claim('b')");
        main.fails(code, &format!("SELECT ramal_merge({merge})"));
        assert_eq!(branch.run(WRITE), 1);
    }
    main.run("BEGIN; SELECT ramal_claim('b'); DO $$ BEGIN PERFORM ramal_merge('b'); EXCEPTION WHEN SQLSTATE 'RM003' THEN END $$");
    assert_eq!(branch.run(WRITE), 1);
    let mut doomed = db.session();
    doomed.run("SELECT ramal_claim('b')");
    main.run(&format!("COMMIT; SELECT pg_terminate_backend({}, 10000)", doomed.pid));
    assert_eq!((status(&mut main, "b"), branch.run(WRITE)), ("open".into(), 1));
}

#[test]
fn nothing_slips_in_between_check_and_replay() {
    let (db, mut main, mut branch) = shop("");
    branch.run(&format!(
        "{WRITE}; SELECT * FROM orders WHERE id = 1; DELETE FROM customer WHERE id = 3"
    ));
    main.run("SELECT pg_advisory_lock(1)");
    let merging = pausing(branch).spawn_blocked("SELECT ramal_merge('b')");
    let written =
        db.session().spawn_blocked("UPDATE customer SET credit = credit + 5 WHERE id = 1");
    let read = db.session().spawn_blocked("UPDATE orders SET total = 0 WHERE id = 1");
    let child = db.session().spawn_blocked("INSERT INTO orders (customer_id) VALUES (3)");
    main.run("UPDATE customer SET credit = 2 WHERE id = 2; SELECT pg_advisory_unlock(1)");
    merging.succeeds();
    written.succeeds();
    read.succeeds();
    child.fails("23503");
    assert_eq!(main.value(CREDITS), "1:5 2:2");
}

#[test]
fn the_check_waits_for_a_writer_and_sees_its_change() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    main.run("BEGIN; UPDATE customer SET credit = 5 WHERE id = 1");
    branch.fails("55P03", "SET lock_timeout = '50ms'; SELECT ramal_merge('b')");
    let merging = branch.spawn_blocked("SELECT ramal_merge('b')");
    main.run("COMMIT");
    merging.fails("RM003");
}

#[test]
fn of_two_merges_over_the_same_rows_one_lands_and_one_is_stale() {
    let (db, mut main, mut first) = shop("");
    let mut second = db.session();
    first.run("UPDATE orders SET total = 1; UPDATE customer SET credit = 1 WHERE id = 3; UPDATE customer SET credit = 1 WHERE id = 1");
    second.run(
        "SELECT ramal_begin('c'); UPDATE customer SET credit = 2; UPDATE orders SET total = 2",
    );
    main.run("SELECT pg_advisory_lock(1)");
    let first = pausing(first).spawn_blocked("SELECT ramal_merge('b')");
    let second = second.spawn_blocked("SELECT ramal_merge('c')");
    main.run("SELECT pg_advisory_unlock(1)");
    first.succeeds();
    assert_eq!(second.fails("RM003").1.detail_json()["count"], 4);
    assert_eq!(main.value(CREDITS), "1:1 2:100 3:1");
}

#[test]
fn a_merge_belongs_to_the_callers_transaction() {
    let (_db, mut main, mut branch) = shop("");
    branch.run(WRITE);
    main.run("BEGIN; SELECT ramal_merge('b'); INSERT INTO audit (what) VALUES ('merged')");
    assert_eq!(main.value(CREDITS), "1:0 2:100 3:100");
    branch.fails("RM002", CREDITS);
    main.run("ROLLBACK");
    assert_eq!((main.value(CREDITS), branch.run(WRITE)), ("1:100 2:100 3:100".into(), 1));
    main.run("BEGIN; SAVEPOINT s; SELECT ramal_merge('b'); ROLLBACK TO s; SELECT ramal_merge('b'); COMMIT");
    assert_eq!(
        (status(&mut main, "b"), main.value(CREDITS)),
        ("merged".into(), "1:0 2:100 3:100".into())
    );
    main.fails("RM002", "SELECT ramal_merge('b')");
}

#[test]
fn a_deadlock_and_a_cancel_keep_their_codes() {
    let (db, mut main, mut branch) = shop(&crate::trigger(
        "wait",
        "AFTER UPDATE",
        "customer",
        "PERFORM pg_advisory_xact_lock(7); RETURN NULL;",
    ));
    branch.run(WRITE);
    main.run("BEGIN; SET deadlock_timeout = '1min'; SELECT pg_advisory_xact_lock(7)");
    let merging = branch.spawn_blocked("SELECT ramal_merge('b')");
    db.session().run(&format!("SELECT pg_cancel_backend({})", merging.pid));
    let merging = merging
        .fails("57014")
        .0
        .spawn_blocked("SET deadlock_timeout = '5s'; SELECT ramal_merge('b')");
    let writer = main.spawn(WRITE);
    merging.fails("40P01");
    writer.succeeds();
}

#[test]
fn transactions_replay_in_the_order_that_they_committed() {
    let (db, mut main, mut slow) = shop("");
    let mut quick = db.session();
    slow.run("BEGIN; UPDATE customer SET credit = 1 WHERE id = 1");
    quick.run("SELECT ramal_checkout('b'); UPDATE customer SET credit = 2 WHERE id = 2");
    slow.run("UPDATE customer SET credit = credit * 10 WHERE id = 2; COMMIT");
    assert_eq!(
        main.rows("SELECT index, input FROM ramal_log('b')"),
        [r#"1|{"credit": 2}"#, r#"2|{"credit": 1}"#, r#"3|{"credit": 20}"#]
    );
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:1 2:20 3:100");
}

#[test]
fn branches_and_main_never_wait_for_each_other() {
    let (db, mut main, mut branch) = shop("");
    main.run(
        "BEGIN; UPDATE customer SET credit = 1 WHERE id = 1; INSERT INTO customer VALUES (9, 'x')",
    );
    let write = "SET LOCAL lock_timeout = '5s'; UPDATE customer SET credit = 2 WHERE id < 3; INSERT INTO customer VALUES (9, 'y'); SELECT FROM orders FOR UPDATE";
    branch.run(&format!("BEGIN; {write}"));
    db.session().run(&format!("BEGIN; SELECT ramal_begin('c'); {write}; COMMIT"));
    assert_eq!(main.run("SELECT FROM customer, orders FOR UPDATE NOWAIT"), 8);
}
