//! The servers of one campaign, the load on them, and the checks after each fault and at the end.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::faults::{Fault, Kind};
use crate::oracle;
use crate::reader::Reader;
use crate::support::{
    ArcadeDb, Cluster, Database, Graph, Proxy, Rng, Session, eventually, output, within,
};
use crate::tellers::Books;

const MARKER: &str = "PRIVATE-VALUE";
const TELLERS: usize = 3;
/// Each teller's pause, which leaves the reader moments between commits.
const PAUSE: Duration = Duration::from_millis(40);

pub struct Bank {
    pub db: Database,
    pub cluster: Cluster,
    pub proxy: Proxy,
    pub arcadedb: ArcadeDb,
    pub graph: Graph,
    pub books: Books,
    pub reader: Mutex<Reader>,
    /// Tellers stand still while this is locked for writing.
    pub counter: RwLock<()>,
    /// The mechanism that is switched off throughout, if any.
    switch: &'static str,
    faults: AtomicUsize,
    /// How many of the crashes in the log the campaign has caused, or already reported.
    known_crashes: AtomicUsize,
}

/// Stops the load however its scope ends.
struct Closing<'a>(&'a AtomicBool);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

impl Bank {
    pub fn open(switch: &'static str) -> Self {
        let arcadedb = ArcadeDb::with_options(&["-Darcadedb.server.httpSessionExpireTimeout=2"]);
        let proxy = Proxy::to(&arcadedb);
        let settings = [
            &proxy.settings(),
            "max_prepared_transactions = 5",
            "deadlock_timeout = 200ms",
            &format!("ramal.faults = '{switch}'"),
        ];
        let cluster = Cluster::new(&settings);
        let db = cluster.database();
        let mut session = db.session();
        session.run(include_str!("bank.sql"));
        session.run("SELECT ramal_mirror_schema('public')");
        session.run("SELECT ramal_wait()");
        let graph = Graph::at(&arcadedb, &db.name);
        let (books, reader, counter, faults, known_crashes) = Default::default();
        Self {
            db,
            cluster,
            proxy,
            arcadedb,
            graph,
            books,
            reader,
            counter,
            switch,
            faults,
            known_crashes,
        }
    }

    /// Runs `campaign` while tellers write and a reader reads, and returns all that was found wrong.
    pub fn under_load(&self, rng: &mut Rng, campaign: impl FnOnce(&Self, &mut Rng)) -> Vec<String> {
        let (bank, closed) = (self, &AtomicBool::new(false));
        thread::scope(|scope| {
            let _closing = Closing(closed);
            for _ in 0..TELLERS {
                let (mut rng, mut connection) = (rng.fork(), None);
                scope.spawn(move || {
                    while !closed.load(Relaxed) {
                        let open = bank.counter.read();
                        bank.books.work(&bank.db, &mut connection, &mut rng);
                        drop(open);
                        thread::sleep(PAUSE);
                    }
                });
            }
            scope.spawn(|| {
                while !closed.load(Relaxed) {
                    let finding =
                        bank.reader.lock().ok().and_then(|mut reader| reader.look(&bank.graph));
                    finding.into_iter().for_each(|finding| bank.books.find(finding));
                    thread::sleep(PAUSE / 2);
                }
            });
            // The first fault may be the last, and the audit wants to see that there was load.
            eventually("the load to run", || {
                !bank.books.findings().is_empty()
                    || bank.books.has_merges() && bank.reader.lock().unwrap().totals > 0
            });
            campaign(bank, rng);
        });
        self.audit()
    }

    /// Injects a fault, and returns how long after its end a new row was in the graph.
    /// Once something is found it does nothing, so that the evidence stays.
    pub fn suffer(&self, fault: &Fault, rng: &mut Rng) -> Duration {
        if !self.books.findings().is_empty() {
            return Duration::ZERO;
        }
        // A new copy would erase the damage of the faults before it.
        if fault.kind == Kind::Recopying {
            self.compare_graph();
        }
        let canary = self.plant_canary();
        (fault.inject)(self, rng);
        self.cluster.wait_until_ready();
        let ended = Instant::now();
        self.await_canary(self.insert_canary(), fault.name);
        let recovery = ended.elapsed();
        let marked = || self.mark_of(canary).is_some_and(|mark| mark == "seen");
        if fault.kind != Kind::Recopying && !within(Duration::from_secs(2), marked) {
            self.books
                .find(format!("a transaction was lost or applied twice after: {}", fault.name));
        }
        self.faults.fetch_add(1, Relaxed);
        recovery
    }

    /// A row that has reached the graph and has been marked there.
    pub fn plant_canary(&self) -> i64 {
        let canary = self.insert_canary();
        self.await_canary(canary, "nothing");
        let mark = format!("MATCH (c:canary {{id: {canary}}}) SET c.mark = 'seen'");
        eventually("the graph to take a mark", || self.graph.try_cypher(&mark).is_ok());
        canary
    }

    fn insert_canary(&self) -> i64 {
        let canary = self.books.next_id();
        self.session().run(&format!("INSERT INTO canary VALUES ({canary}, 'new')"));
        canary
    }

    fn await_canary(&self, canary: i64, after: &str) {
        let mut session = self.session();
        let mut halted = || session.value("SELECT state FROM ramal.mirror_status") == "halted";
        within(Duration::from_secs(120), || self.mark_of(canary).is_some() || halted());
        if !within(Duration::from_secs(1), || self.mark_of(canary).is_some()) {
            self.books.find(format!("the mirror stands still after {after}: {}", self.status()));
        }
    }

    pub fn mark_of(&self, canary: i64) -> Option<serde_json::Value> {
        let query = format!("MATCH (c:canary {{id: {canary}}}) RETURN c.mark AS mark");
        Some(self.graph.try_cypher(&query).ok()?.pop()?["mark"].take())
    }

    /// A session, once Postgres is back.
    pub fn session(&self) -> Session {
        let mut session = None;
        eventually("a connection", || {
            session = self.db.try_connect("postgres", "").ok();
            session.is_some()
        });
        session.unwrap()
    }

    pub fn status(&self) -> String {
        self.session().value("SELECT * FROM ramal.mirror_status")
    }

    pub fn worker(&self) -> i32 {
        let mut session = self.session();
        session.wait_for("SELECT state, pid IS NULL FROM ramal.mirror_status", "streaming|f");
        session.value("SELECT pid FROM ramal.mirror_status").parse().unwrap()
    }

    /// The value of `ramal.faults` that arms these points.
    pub fn armed(&self, points: &str) -> String {
        format!("ramal.faults = '{}, {points}'", self.switch)
    }

    /// Arms points for all processes. It needs no connection, as the points may be crashing the server.
    pub fn arm(&self, points: &str) {
        self.cluster.configure(&[&self.armed(points)]);
        output(
            self.cluster
                .as_owner("pg_ctl")
                .args(["reload", "--pgdata"])
                .arg(self.cluster.data_directory()),
        );
    }

    /// Has `cause` kill a process with SIGKILL, and waits until the postmaster has started over.
    pub fn crash(&self, cause: impl FnOnce()) {
        let restarts = || self.cluster.log().matches("reinitializing").count();
        self.report_crashes(|_| true);
        let before = restarts();
        cause();
        eventually("a crash", || restarts() > before);
        self.excuse_kills();
    }

    /// Those since the last `crash` began.
    pub fn excuse_kills(&self) {
        self.report_crashes(|line| !line.contains("signal 9"));
    }

    fn report_crashes(&self, is_unexpected: impl Fn(&str) -> bool) {
        let crashes = self.cluster.crashes();
        let new = &crashes[self.known_crashes.swap(crashes.len(), Relaxed)..];
        let unexpected = new.iter().filter(|line| is_unexpected(line));
        unexpected.for_each(|line| self.books.find(format!("a crash: {line}")));
    }

    /// Every row, value and edge, with the tellers standing still.
    fn compare_graph(&self) {
        let (_closed, mut session) = (self.counter.write(), self.session());
        session.run("DELETE FROM canary");
        session.run("SELECT ramal_wait('5 minutes')");
        for difference in oracle::differences(&self.db, &self.graph).into_iter().take(10) {
            self.books.find(difference);
        }
    }

    fn audit(&self) -> Vec<String> {
        let mut session = self.session();
        let (transfers, merges) = self.books.audit(&mut session);
        if self.books.findings().is_empty() {
            self.compare_graph();
            self.db.tool(
                "pg_amcheck",
                &["--install-missing", "--heapallindexed", "--schema=public", "--schema=ramal*"],
            );
        }

        let log = self.cluster.log() + &self.status();
        let leaks = log
            .lines()
            .filter(|line| line.contains(MARKER) || line.contains(&self.arcadedb.password));
        leaks.take(3).for_each(|line| self.books.find(format!("a value in the log: {line}")));
        self.report_crashes(|_| true);

        let (faults, totals) = (self.faults.load(Relaxed), self.reader.lock().unwrap().totals);
        println!("{faults} faults, {transfers} transfers, {merges} merges, {totals} totals read");
        assert!(transfers > 0 && merges > 0 && totals > 0, "the load did not run");
        self.books.findings()
    }
}
