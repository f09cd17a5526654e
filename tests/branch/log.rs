//! The log has every write once, whether its row is still the branch's or has been replaced.

use crate::support::Session;
use crate::{CREDITS, shop};

fn credits_logged(session: &mut Session, branch: &str) -> String {
    session.value(&format!(
        "SELECT string_agg(concat(left(type, 1), key->>'id', '=', input->>'credit'), ' ' ORDER BY index)
         FROM ramal_log('{branch}') WHERE NOT nested"
    ))
}

#[test]
fn replaced_rows_stay_in_order() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = id WHERE id <= 3");
    branch.run("INSERT INTO customer VALUES (7, 'Di', NULL, 7), (8, 'Ed', NULL, 8)");
    branch.run("UPDATE customer SET credit = 20 WHERE id = 2; DELETE FROM customer WHERE id = 7");
    branch.run("INSERT INTO customer VALUES (8, '', NULL, 0), (9, '', NULL, 9) ON CONFLICT (id) DO UPDATE SET credit = 80");
    let logged = "u1=1 u2=2 u3=3 i7=7 i8=8 u2=20 d7= u8=80 i9=9";
    assert_eq!(credits_logged(&mut main, "b"), logged);

    main.run("VACUUM FULL");
    main.run("SELECT ramal_fork('b', 'fork', enter => false)");
    assert_eq!(credits_logged(&mut main, "fork"), logged);

    // What lands differs from the branch's rows, which are then kept for the log alone.
    main.run("UPDATE customer SET name = 'x' WHERE id = 3");
    assert_eq!(main.value("SELECT replayed FROM ramal_merge('b', 'ignore')"), "9");
    assert_eq!(main.value(CREDITS), "1:1 2:20 3:3 8:80 9:9");
    assert_eq!(credits_logged(&mut main, "b"), logged);
}

#[test]
fn a_replacement_that_is_not_committed_neither_doubles_nor_drops_an_entry() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1 WHERE id = 1");

    branch.run("BEGIN; SAVEPOINT s; UPDATE customer SET credit = 2 WHERE id = 1");
    assert_eq!(credits_logged(&mut branch, "b"), "u1=1 u1=2");
    assert_eq!(credits_logged(&mut main, "b"), "u1=1");
    branch.run("ROLLBACK TO s");
    assert_eq!(credits_logged(&mut branch, "b"), "u1=1");

    branch.run("UPDATE customer SET credit = 3 WHERE id = 1; COMMIT");
    assert_eq!(credits_logged(&mut main, "b"), "u1=1 u1=3");
}

#[test]
fn a_write_that_waited_for_its_row_is_logged_once() {
    let (db, mut main, mut branch) = shop("");
    let mut other = db.session();
    other.run("SELECT ramal_checkout('b')");
    branch.run("BEGIN; UPDATE customer SET credit = credit + 1 WHERE id <= 2");
    let waiting = other.spawn_blocked(
        "UPDATE customer SET credit = credit + 10 WHERE id = 1 OR id = 2 AND credit = 100",
    );
    branch.run("COMMIT");
    waiting.succeeds();
    assert_eq!(credits_logged(&mut main, "b"), "u1=101 u2=101 u1=111");
    main.run("SELECT ramal_merge('b')");
    assert_eq!(main.value(CREDITS), "1:111 2:101 3:100");
}

#[test]
fn a_merge_of_a_damaged_log_fails_rather_than_lose_a_write() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1");
    let prefix =
        main.value("SELECT prefix FROM ramal.storage WHERE relation = 'customer'::regclass");
    main.run(&format!("DELETE FROM ramal_store.{prefix}_twin WHERE id = 2"));
    let error = main.fails("RM004", "SELECT ramal_merge('b')");
    assert!(
        error.detail_json()["error"]["message"].as_str().unwrap().contains("storage"),
        "{error}"
    );
    assert_eq!(main.value(CREDITS), "1:100 2:100 3:100");
}
