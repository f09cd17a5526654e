//! A long call can be cancelled, and the branch is then as it was.

use crate::support::Database;

#[test]
fn long_calls_yield_to_a_statement_timeout() {
    let db = Database::with(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT generate_series(1, 50000), 0",
    );
    let mut session = db.session();
    session.run("SELECT ramal_begin('b'); UPDATE t SET n = 1");
    session.run("SELECT ramal_checkout('main')");
    for function in ["diff", "show", "log", "stale", "fork", "rebase", "propose", "merge"] {
        session.run("SET statement_timeout = '3ms'");
        session.fails("57014", &format!("SELECT count(*) FROM ramal_{function}('b')"));
        // On a busy machine, even this can take longer.
        while session.try_run("RESET statement_timeout").is_err() {}
        assert_eq!(
            session.rows("SELECT name, status, ramal_current() FROM ramal.branches"),
            ["b|open|main"],
            "{function}"
        );
    }
    assert_eq!(session.number("SELECT changed FROM ramal_merge('b')"), 50_000);
}
