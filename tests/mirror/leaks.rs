//! No row value, key, tenant or secret reaches the server log, a view or an error, by any path.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::fixture::Mirror;
use crate::support::{ArcadeEndpoint, Cluster, Proxy, ProxyFault};

/// The statements build it from two halves, as Postgres logs a statement that fails.
const MARKER: &str = "canary";
const IN_SQL: &str = "'can' || 'ary'";

#[derive(Default)]
struct Shown(String);

impl Shown {
    /// Adds what both views hold, and the error of `sql`.
    #[track_caller]
    fn error(&mut self, m: &mut Mirror, code: &str, sql: &str) {
        self.0 += &format!("{:?}", m.pg.fails(code, sql));
        for source in ["mirror_status", "mirror_tables", "mirror_control"] {
            self.0 += &m.pg.rows(&format!("SELECT * FROM ramal.{source}")).concat();
        }
        self.0 += &m.pg.notices().concat();
    }

    #[track_caller]
    fn halt(&mut self, m: &mut Mirror, reason: &str) {
        self.error(m, "RM005", "SELECT ramal_wait()");
        assert_eq!(m.status("reason"), reason);
    }
}

#[test]
fn the_marker_is_nowhere() {
    let proxy = Proxy::to(&ArcadeEndpoint::shared());
    let cluster = Cluster::new(&[
        &proxy.settings(),
        "log_min_messages = debug1",
        "log_error_verbosity = verbose",
    ]);
    let table = "CREATE TABLE t (id text, day date DEFAULT '2020-01-01', org text, body text, PRIMARY KEY (id, day))";
    let (mut m, mut shown, mut serial) = (Mirror::on(&cluster, table), Shown::default(), 0);
    m.apply("SELECT ramal_mirror('t', tenant_column => 'org')");
    let mut insert = |m: &mut Mirror| {
        serial += 1;
        m.pg.run(&format!(
            "INSERT INTO t (id, org, body) VALUES ({IN_SQL} || {serial}, {IN_SQL}, {IN_SQL})"
        ));
    };

    // ArcadeDB's own errors, which quote the values.
    for (obstacle, removal) in [
        ("CREATE INDEX ON t (body) UNIQUE", "DROP INDEX `t[body]`"),
        ("ALTER PROPERTY t.id REGEXP '.*[12]'", "ALTER PROPERTY t.id REGEXP '.*'"),
    ] {
        m.graph.sql(obstacle);
        (0..2).for_each(|_| insert(&mut m));
        shown.halt(&mut m, "sink_failed");
        m.graph.sql(removal);
        m.apply("SELECT ramal_resume()");
    }
    for (status, reason) in
        [(400, "sink_failed"), (401, "sink_denied"), (413, "transaction_too_large")]
    {
        proxy.always_on(MARKER, ProxyFault::Echo(status));
        insert(&mut m);
        shown.halt(&mut m, reason);
        proxy.clear();
        m.apply("SELECT ramal_resume()");
    }
    proxy.always_on(MARKER, ProxyFault::Echo(503));
    insert(&mut m);
    m.wait_for_status("state", "retrying");
    shown.error(&mut m, "RM006", "SELECT ramal_wait('10 ms')");
    proxy.clear();
    m.check();

    // Errors and panics that quote a row: in the stream, a copy, a comparison and a branch.
    for fault in ["mirror_panic_with_row", "mirror_error_with_row", "mirror_panic_in_helper"] {
        m.pg.run(&format!("SET ramal.faults = '{fault}'"));
        shown.error(&mut m, "58000", "SELECT ramal_verify()");
        m.pg.run("SELECT ramal_begin()");
        insert(&mut m);
        shown.error(&mut m, "58000", "SELECT ramal_cypher('RETURN 1')");
        m.pg.run("SELECT ramal_checkout('main'); RESET ramal.faults");
        m.set("ramal.faults", fault);
        insert(&mut m);
        shown.halt(&mut m, "sink_failed");
        m.pg.run("SELECT ramal_resync()");
        shown.halt(&mut m, "sink_failed");
        m.reset("ramal.faults");
        m.apply("SELECT ramal_resume()");
    }

    for query in [
        "MATCH (n:t) RETURN date(n.body)",
        "MATCH (n:t) RETURN n.body * 2",
        "MATCH (n:t) RETURN duration(n.id)",
    ] {
        assert!(m.graph.try_cypher(query).is_err());
        shown.error(&mut m, "22023", &format!("SELECT ramal_cypher('{query}')"));
    }
    for (change, reason) in
        [("org = NULL", "tenant_required"), ("day = 'infinity'", "unsupported_value")]
    {
        m.pg.run(&format!("UPDATE t SET {change}"));
        shown.halt(&mut m, reason);
        m.apply("UPDATE t SET org = id, day = DEFAULT; SELECT ramal_resync()");
    }

    // Secrets, changed by a reload and refused by the other side.
    proxy.always(ProxyFault::Echo(401));
    for setting in ["ramal.arcadedb_password", "ramal.arcadedb_token"] {
        cluster.configure(&[&format!("{setting} = '{MARKER}'")]);
        cluster.reload();
        m.pg.run("SELECT ramal_resume()");
        shown.halt(&mut m, "sink_denied");
    }
    let monitor = m.db.role("monitor");
    m.pg.run(&format!("GRANT pg_monitor TO {monitor}"));
    shown.0 += &m
        .db
        .session_as(&monitor)
        .rows("SELECT * FROM pg_settings WHERE name LIKE 'ramal.%'")
        .concat();
    assert_eq!(
        m.db.session().value("SHOW ramal.arcadedb_token"),
        MARKER,
        "a superuser may read it"
    );

    let log = cluster.log();
    assert!(
        log.contains("mirror_halted")
            && log.contains("sink_denied")
            && shown.0.contains("DuplicatedKeyException")
    );
    let encoded = |password: &str| BASE64_STANDARD.encode(format!("root:{password}"));
    for secret in
        [MARKER, &encoded(MARKER), &proxy.password, &encoded(&proxy.password), "injected panic"]
    {
        let leaks: Vec<&str> =
            log.lines().chain([shown.0.as_str()]).filter(|text| text.contains(secret)).collect();
        assert!(leaks.is_empty(), "{leaks:#?}");
    }
}
