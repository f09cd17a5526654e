//! An agent proposes, and a person decides.

use crate::support::{Database, Role, Session};
use crate::{CREDITS, SHOP, status};

pub struct Review {
    pub agent: Session,
    pub reviewer: Session,
    pub admin: Session,
    pub roles: [Role; 2],
    pub db: Database,
}

/// The shop with `more` set up in it, a confined agent in the branch `b`, and a reviewer.
pub fn review(more: &str) -> Review {
    let db = Database::with(SHOP);
    let (roles, mut admin) = ([db.role("agent"), db.role("reviewer")], db.session());
    admin.run(&more.replace("{agent}", &roles[0].name).replace("{reviewer}", &roles[1].name));
    admin.run(&format!(
        "SELECT ramal_confine('{}'); GRANT EXECUTE ON FUNCTION ramal_approve TO {}",
        roles[0], roles[1]
    ));
    let [mut agent, reviewer] = roles.each_ref().map(|role| db.session_as(role));
    agent.run("SELECT ramal_begin('b')");
    Review { agent, reviewer, admin, roles, db }
}

const WRITE: &str = "UPDATE customer SET credit = 1 WHERE id = 1";

#[test]
fn a_proposal_is_frozen_read_and_approved() {
    let mut r = review("");
    r.agent.run(WRITE);
    r.reviewer.fails("RM001", "SELECT ramal_diff('b')");
    let digest = r.agent.value("SELECT ramal_propose('b', 'a refund')");
    r.agent.fails("RM002", &format!("SELECT ramal_checkout('b'); {WRITE}"));
    r.agent.fails("RM002", "SELECT ramal_rebase('b')");
    r.admin.fails("RM002", "SELECT ramal_merge('b')");
    assert_eq!(
        r.reviewer.value("SELECT status, digest, proposed_by, proposal_reason FROM ramal.branches"),
        format!("proposed|{digest}|{}|a refund", r.roles[0])
    );
    r.reviewer.run("SELECT ramal_checkout('b')");
    assert_eq!(r.reviewer.value(CREDITS), "1:1 2:100 3:100");
    assert_eq!(
        r.reviewer.value(&format!(
            "SELECT status, changed FROM ramal_approve('b', 'fine', expect => '{digest}')"
        )),
        "merged|1"
    );
    assert_eq!(
        r.reviewer.value(&format!("SELECT ramal_current(), ({CREDITS})")),
        "main|1:1 2:100 3:100"
    );
    assert_eq!(
        r.agent.value("SELECT status, decided_by, decision_reason FROM ramal.branches"),
        format!("merged|{}|fine", r.roles[1])
    );
    r.reviewer.run("SELECT ramal_merge(ramal_revert('b'))");
    assert_eq!(r.admin.value(CREDITS), "1:100 2:100 3:100");
}

#[test]
fn what_was_reviewed_is_what_merges() {
    let mut r = review("");
    r.agent.run(WRITE);
    let digest = r.agent.value("SELECT ramal_propose('b')");
    r.agent.run("SELECT ramal_withdraw('b')");
    assert_eq!(r.agent.value("SELECT ramal_propose('b')"), digest);
    r.agent.run("SELECT ramal_withdraw('b'); SELECT ramal_checkout('b'); UPDATE customer SET credit = 9 WHERE id = 2; UPDATE customer SET credit = 100 WHERE id = 2");
    assert_ne!(r.agent.value("SELECT ramal_propose('b')"), digest);
    r.reviewer.fails("RM002", &format!("SELECT ramal_approve('b', expect => '{digest}')"));
    assert_eq!(
        (status(&mut r.reviewer, "b"), r.admin.value(CREDITS)),
        ("proposed".into(), "1:100 2:100 3:100".into())
    );
}

#[test]
fn a_stale_proposal_is_withdrawn_rebased_and_approved() {
    let mut r = review("");
    r.agent.run(&format!("{WRITE}; SELECT ramal_propose('b')"));
    r.admin.run("UPDATE customer SET name = 'Ida' WHERE id = 1");
    r.reviewer.fails("RM003", "SELECT ramal_approve('b')");
    assert_eq!(status(&mut r.reviewer, "b"), "proposed");
    r.agent.run("SELECT ramal_withdraw('b'); SELECT ramal_rebase('b'); SELECT ramal_propose('b')");
    r.reviewer.run("SELECT ramal_approve('b')");
    assert_eq!(r.admin.value("SELECT name, credit FROM customer WHERE id = 1"), "Ida|1");
}

#[test]
fn a_rejected_proposal_stays_on_record() {
    let mut r = review("");
    r.agent.run(&format!("SET app.key = hush; {WRITE}"));
    r.admin.fails("RM002", "SELECT ramal_approve('b')");
    r.agent.run("SELECT ramal_propose('b')");
    r.agent.fails("42501", "SELECT ramal_reject('b')");
    r.reviewer.run("SELECT ramal_reject('b', 'too much')");
    assert_eq!(r.agent.value("SELECT status, decision_reason, (SELECT count(*) FROM ramal_diff('b')) FROM ramal.branches"), "rejected|too much|1");
    r.reviewer.fails("RM002", "SELECT ramal_approve('b')");
    assert_eq!(
        r.admin.value(&format!("SELECT ({CREDITS}), count(*) FROM ramal.log_settings")),
        "1:100 2:100 3:100|0"
    );
}

#[test]
fn three_rows_read_well() {
    let mut r = review("");
    r.agent.run("SET app.key = hush; UPDATE customer SET credit = 1, name = E'A\\nda' WHERE id = 1; DELETE FROM orders WHERE id = 2");
    r.agent.run("INSERT INTO customer (name) VALUES ('Di'); UPDATE customer SET credit = credit WHERE id = 3");
    let digest = r.agent.value("SELECT ramal_propose('b', 'tidy')");
    let expected = format!(
        r#"Branch b (proposed): 3 rows changed
Written by: {0}
Proposed by: {0}: tidy
Settings: app.key
Digest: {digest}

customer: 1 created, 1 updated
  ~ id=1  name: "Ada" → "A\nda", credit: 100 → 1
  + id=4  name: "Di", credit: 100

orders: 1 deleted
  - id=2  customer_id: 2, total: 20

1 row written, with no change in the end"#,
        r.roles[0]
    );
    assert_eq!(r.reviewer.rows("SELECT ramal_show('b')").join("\n"), expected);
}

#[test]
fn a_hundred_thousand_rows_read_well() {
    let mut r = review(
        "CREATE TABLE item AS SELECT g AS id, 1 AS price, repeat('x', 100) AS text FROM generate_series(1, 100000) g; ALTER TABLE item ADD PRIMARY KEY (id); GRANT ALL ON item TO PUBLIC",
    );
    r.agent.run("UPDATE item SET text = text || '!' WHERE id = 1; UPDATE item SET price = 2; DELETE FROM item WHERE id = 99999");
    let lines = r.agent.rows("SELECT ramal_show('b', max_rows => 2)");
    let x = "x".repeat(20);
    let expected = format!(
        r#"item: 99999 updated, 1 deleted
  changed: price in 99999 rows, text in 1 row
  ~ id=1  price: 1 → 2, text: …{x}" → …{x}!"
  ~ id=2  price: 1 → 2
  - id=99999
      price: 1
      text: "{}… (102 characters)
  … and 99997 more: raise max_rows, or query ramal_diff"#,
        "x".repeat(59)
    );
    assert_eq!(lines[3..].join("\n"), expected);
}
