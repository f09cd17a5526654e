//! A mirrored database, and how fast its backlog reaches the graph.

use crate::report::milliseconds;
use crate::support::{Database, Graph, Session, pause_worker};

pub struct Subject {
    pub pg: Session,
    pub graph: Graph,
    pub db: Database,
}

impl Subject {
    /// Runs `sql`, and mirrors nothing yet.
    pub fn unmapped(sql: &str) -> Self {
        let db = Database::with(sql);
        let mut pg = db.session();
        pg.run("SET synchronous_commit = off");
        Self { pg, graph: Graph::of(&db), db }
    }

    pub fn of(sql: &str) -> Self {
        let mut subject = Self::unmapped(sql);
        subject.time("SELECT ramal_mirror_schema('public')");
        subject
    }

    pub fn worker(&mut self) -> i32 {
        self.pg.number("SELECT pid FROM ramal.mirror_status") as i32
    }

    /// The milliseconds until `sql` has run and the graph has its effect.
    pub fn time(&mut self, sql: &str) -> f64 {
        milliseconds(|| (self.pg.run(sql), self.pg.run("SELECT ramal_wait('1 hour')")))
    }

    /// Runs `write` while the worker stands still, and returns the milliseconds that it then needs.
    pub fn drain(&mut self, write: impl FnOnce(&mut Self)) -> f64 {
        let worker = self.worker();
        let paused = pause_worker(&mut self.pg, worker).unwrap();
        write(self);
        // The WAL is on disk before the clock starts.
        self.pg
            .run("SET LOCAL synchronous_commit = on; SELECT pg_logical_emit_message(true, '', '')");
        drop(paused);
        self.time("")
    }
}

/// By a counter that ArcadeDB keeps, where a pattern would scan.
pub fn records(graph: &Graph, label: &str) -> u64 {
    graph.sql(&format!("SELECT count(*) AS n FROM `{label}`"))[0]["n"].as_u64().unwrap()
}
