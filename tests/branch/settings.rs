//! The settings that a write ran under, in the check and in the replay.

use crate::{shop, trigger};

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
