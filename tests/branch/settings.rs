//! The settings that a write ran under, in the check and in the replay.

use crate::{shop, stale_rows, trigger};

#[test]
fn an_empty_custom_setting_replays_as_empty_and_an_unset_one_never_as_the_mergers() {
    let body =
        "INSERT INTO audit (what) VALUES (current_setting('app.tenant', true)); RETURN NULL;";
    for (in_branch, in_merge, seen) in [
        ("", "", "NULL"),
        ("SET app.tenant = ''", "", ""),
        // Postgres has no way to make a session forget a setting's name.
        ("", "SET app.tenant = 'south'", ""),
    ] {
        let (_db, mut main, mut branch) = shop(&trigger("note", "AFTER UPDATE", "customer", body));
        branch.run(&format!("{in_branch}; UPDATE customer SET credit = 0 WHERE id = 1"));
        main.run(&format!("{in_merge}; SELECT ramal_merge('b')"));
        assert_eq!(main.value("SELECT what FROM audit"), seen, "{in_branch} / {in_merge}");
    }
}

#[test]
fn a_write_as_a_replica_cascades_to_nothing() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("SET session_replication_role = replica");
    branch.run("DELETE FROM customer WHERE id = 1; UPDATE customer SET id = 9 WHERE id = 2");
    branch.run("RESET session_replication_role; DELETE FROM customer WHERE id = 3");
    main.run("INSERT INTO orders (customer_id) VALUES (1), (3)");
    assert_eq!(stale_rows(&mut main), [r#"orders|{"id": 4}|cascade|written"#]);
    main.run("DELETE FROM orders WHERE id = 4; SELECT ramal_merge('b')");
    assert_eq!(main.rows("SELECT id, customer_id FROM orders ORDER BY id"), ["1|1", "2|2", "3|1"]);
}

#[test]
fn a_cascade_counts_in_the_replication_roles_that_its_trigger_is_enabled_for() {
    for (enabled, role, cascades) in
        [("ALWAYS", "replica", true), ("REPLICA", "replica", true), ("REPLICA", "origin", false)]
    {
        let (_db, mut main, mut branch) = shop(&format!(
            "DO $$ BEGIN EXECUTE (
                 SELECT format('ALTER TABLE customer ENABLE {enabled} TRIGGER %I', tgname)
                 FROM pg_trigger WHERE tgfoid = '\"RI_FKey_cascade_del\"'::regproc AND tgrelid = 'customer'::regclass
             ); END $$;"
        ));
        branch.run(&format!("SET session_replication_role = {role}"));
        branch.run("DELETE FROM customer WHERE id = 3");
        main.run("INSERT INTO orders (customer_id) VALUES (3)");
        assert_eq!(stale_rows(&mut main).len(), usize::from(cascades), "{enabled} as {role}");
        main.run("SELECT ramal_merge('b', 'ignore')");
        assert_eq!(main.number("SELECT count(*) FROM orders"), if cascades { 2 } else { 3 });
    }
}
