//! A mirrored database with a session on it and a direct line to its graph.

use crate::oracle;
use crate::support::{
    ArcadeEndpoint, Cluster, Database, Graph, Proxy, ProxyFault, Server, Session, SqlError,
};

pub struct Mirror {
    pub pg: Session,
    pub graph: Graph,
    pub db: Database,
}

/// Text that is stored out of line, as it does not compress.
pub const TOASTED: &str = "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 400) i)";

impl Mirror {
    /// Runs `sql`, and mirrors nothing yet.
    #[track_caller]
    pub fn unmapped(sql: &str) -> Self {
        Self::on(&Server::shared(), sql)
    }

    #[track_caller]
    pub fn on(server: &Server, sql: &str) -> Self {
        let mut mirror = Self::of_database(server.database());
        mirror.pg.run(sql);
        mirror
    }

    /// Like `unmapped`, for an ArcadeDB of the test's own.
    #[track_caller]
    pub fn aimed_at(arcadedb: &ArcadeEndpoint, sql: &str) -> Self {
        let mut mirror = Self::unmapped(sql);
        mirror.graph = Graph::at(arcadedb, &mirror.db.name);
        mirror.set("ramal.arcadedb_url", &arcadedb.url);
        mirror.set("ramal.arcadedb_password", &arcadedb.password);
        mirror
    }

    pub fn of_database(db: Database) -> Self {
        Self { pg: db.session(), graph: Graph::of(&db), db }
    }

    /// Runs `sql`, and mirrors the schema `public`.
    #[track_caller]
    pub fn of(sql: &str) -> Self {
        Self::unmapped(sql).mapped()
    }

    /// The same, through a proxy.
    #[track_caller]
    pub fn behind_proxy(sql: &str) -> (Self, Proxy) {
        let (mut mirror, proxy) = (Self::unmapped(sql), Proxy::to(&ArcadeEndpoint::shared()));
        mirror.set("ramal.arcadedb_url", &proxy.url);
        (mirror.mapped(), proxy)
    }

    #[track_caller]
    pub fn mapped(mut self) -> Self {
        self.pg.run("SELECT ramal_mirror_schema('public')");
        self.wait();
        self
    }

    /// For the database, and so for its worker.
    pub fn set(&mut self, setting: &str, value: &str) {
        self.pg.run(&format!("ALTER DATABASE {} SET {setting} = '{value}'", self.db.name));
    }

    pub fn reset(&mut self, setting: &str) {
        self.pg.run(&format!("ALTER DATABASE {} RESET {setting}", self.db.name));
    }

    #[track_caller]
    pub fn wait(&mut self) {
        self.pg.run("SELECT ramal_wait('1 minute')");
    }

    /// Runs `sql`, and then `check`.
    #[track_caller]
    pub fn apply(&mut self, sql: &str) {
        self.pg.run(sql);
        self.check();
    }

    /// Waits, and asserts that the graph equals the tables.
    #[track_caller]
    pub fn check(&mut self) {
        self.wait();
        let differences = self.differences();
        assert!(
            differences.is_empty(),
            "the graph differs from the tables:\n{}",
            differences.join("\n")
        );
    }

    pub fn differences(&self) -> Vec<String> {
        oracle::differences(&self.db, &self.graph)
    }

    /// Columns of `ramal.mirror_status`.
    #[track_caller]
    pub fn status(&mut self, columns: &str) -> String {
        self.pg.value(&format!("SELECT {columns} FROM ramal.mirror_status"))
    }

    #[track_caller]
    pub fn wait_for_status(&mut self, columns: &str, expected: &str) {
        self.pg.wait_for(&format!("SELECT {columns} FROM ramal.mirror_status"), expected);
    }

    /// Asserts that the mirror halts, with `reason|relation|op`, in both the error and the view.
    #[track_caller]
    pub fn halts(&mut self, expected: &str) -> SqlError {
        let error = self.pg.fails("RM005", "SELECT ramal_wait('1 minute')");
        assert_eq!(self.status("state, reason, relation, op"), format!("halted|{expected}"));
        let detail = error.detail_json();
        let fields =
            ["reason", "relation", "op"].map(|field| detail[field].as_str().unwrap_or("NULL"));
        assert_eq!(fields.join("|"), expected);
        assert!(
            error.message.starts_with("mirror_halted: ") && error.hint.contains("ramal"),
            "{error:?}"
        );
        assert!(self.status("hint").starts_with(&error.hint));
        error
    }

    #[track_caller]
    pub fn verify(&mut self) -> Vec<String> {
        self.pg.rows("SELECT * FROM ramal_verify() ORDER BY relation::text, key::text, problem")
    }

    pub fn slots(&mut self) -> i64 {
        self.pg
            .number("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()")
    }
}

/// A cluster of the test's own, whose one database mirrors `NOTES` through a proxy.
pub fn private(settings: &[&str]) -> (Mirror, Proxy, Cluster) {
    let proxy = Proxy::to(&ArcadeEndpoint::shared());
    let cluster = Cluster::new(&[&[proxy.settings().as_str()], settings].concat());
    (Mirror::on(&cluster, NOTES).mapped(), proxy, cluster)
}

pub const NOTES: &str = "
    CREATE TABLE note (id int PRIMARY KEY, org text, body text); INSERT INTO note VALUES (1, 'a', 'first')";

impl Mirror {
    /// After a restart, or in a copy of the cluster.
    pub fn reconnected(&self, server: &Server) -> Self {
        Self { graph: self.graph.clone(), ..Self::of_database(self.db.on(server)) }
    }

    #[track_caller]
    pub fn notes(&self) -> serde_json::Value {
        self.graph.column("MATCH (n:note) RETURN n.id ORDER BY n.id")
    }

    /// Cuts the worker off, so that it lets go of its slot.
    pub fn cut_off(&mut self, proxy: &Proxy) {
        proxy.always(ProxyFault::Reset);
        self.pg.fails("RM006", "SELECT ramal_wait('1 ms')");
        self.wait_for_status("state, reason", "retrying|sink_unreachable");
    }
}
