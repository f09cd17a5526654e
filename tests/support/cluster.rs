//! A Postgres cluster of one test's own, to restart, crash, copy and fail over.

use std::io::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::{alive, private_path, read, script, variable};
use super::{ArcadeEndpoint, Server, eventually, output, signal};

/// Stopped when dropped. Its files are kept if the test failed.
pub struct Cluster {
    server: Server,
    programs: PathBuf,
}

impl Cluster {
    /// A running cluster with ramal loaded, that mirrors to the shared ArcadeDB.
    /// Each setting is a line of postgresql.conf, and overrides those defaults.
    pub fn new(settings: &[&str]) -> Self {
        let cluster = Self::stopped(settings);
        cluster.start();
        cluster
    }

    pub fn stopped(settings: &[&str]) -> Self {
        Self::stopped_of(variable("PG_BIN").as_ref(), settings)
    }

    /// The same with the programs of another Postgres.
    pub fn stopped_of(programs: &Path, settings: &[&str]) -> Self {
        let directory = private_path("postgres");
        output(script("postgres.sh").env("PG_BIN", programs).arg("create").arg(&directory));
        let cluster = Self { server: Server::at(&directory), programs: programs.into() };
        let arcadedb = ArcadeEndpoint::shared().settings();
        cluster.configure(&["fsync = off", &arcadedb]);
        cluster.configure(settings);
        cluster
    }

    /// Adds lines to postgresql.conf, which count from the next reload or start.
    pub fn configure(&self, settings: &[&str]) {
        let path = self.data_directory().join("postgresql.conf");
        let mut file = std::fs::File::options().append(true).open(path).unwrap();
        writeln!(file, "{}", settings.join("\n")).unwrap();
    }

    pub fn reload(&self) {
        self.session().run("SELECT pg_reload_conf()");
    }

    #[track_caller]
    pub fn start(&self) {
        output(&mut self.script("start"));
    }

    /// A fast shutdown, which must end within 20 seconds.
    #[track_caller]
    pub fn stop(&self) {
        self.pg_ctl(&["stop", "--mode=fast", "--timeout=20"]);
    }

    #[track_caller]
    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    /// `kill -9` of the postmaster and all its children.
    pub fn kill(&self) {
        let lock_file = self.data_directory().join("postmaster.pid");
        let postmaster: i32 = read(&lock_file).lines().next().unwrap().parse().unwrap();
        // Stopped, it forks no more, and the ids of its children cannot be reused.
        signal(postmaster, libc::SIGSTOP);
        let children = read(format!("/proc/{postmaster}/task/{postmaster}/children"));
        let mut pids: Vec<i32> =
            children.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
        pids.push(postmaster);
        for &pid in &pids {
            signal(pid, libc::SIGKILL);
        }
        eventually("Postgres to die", || !pids.iter().any(|&pid| alive(pid)));
        // Postgres would take an unreaped postmaster for a live one.
        std::fs::remove_file(lock_file).unwrap();
    }

    /// A base backup as a cluster of its own, on another port and not yet started.
    /// `arguments` go to `pg_basebackup`.
    pub fn base_backup(&self, arguments: &[&str]) -> Self {
        let mut copy = Self::stopped(&[]);
        std::fs::remove_dir_all(copy.data_directory()).unwrap();
        copy.server.password.clone_from(&self.password);
        let mut backup = copy.as_owner("pg_basebackup");
        backup.env("PGPORT", self.port.to_string()).env("PGPASSWORD", &self.password);
        backup.args(["--checkpoint=fast", "--no-sync"]).args(arguments);
        output(backup.arg("--pgdata").arg(copy.data_directory()));
        copy.configure(&[&format!("port = {}", copy.port)]);
        copy
    }

    /// Gives the superuser of this stopped cluster the password that it has in another.
    pub fn take_password_of(&mut self, other: &Server) {
        self.start();
        self.session().run(&format!("ALTER ROLE postgres PASSWORD '{}'", other.password));
        self.server.password.clone_from(&other.password);
        self.stop();
    }

    /// A running hot standby of this cluster.
    pub fn standby(&self) -> Self {
        let standby = self.base_backup(&["--write-recovery-conf"]);
        standby.start();
        standby
    }

    /// Waits until this standby has replayed all that `primary` has flushed.
    #[track_caller]
    pub fn catch_up_with(&self, primary: &Server) {
        let lsn = primary.session().value("SELECT pg_current_wal_flush_lsn()");
        self.session().wait_for(&format!("SELECT pg_last_wal_replay_lsn() >= '{lsn}'"), "t");
    }

    #[track_caller]
    pub fn promote(&self) {
        self.pg_ctl(&["promote"]);
    }

    /// A server program, run as the user that owns the cluster.
    pub fn as_owner(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.script("as-owner");
        command.arg(program.as_ref());
        command
    }

    #[track_caller]
    fn pg_ctl(&self, arguments: &[&str]) {
        output(
            self.as_owner(self.programs.join("pg_ctl"))
                .args(arguments)
                .arg("--pgdata")
                .arg(self.data_directory()),
        );
    }

    fn script(&self, action: &str) -> Command {
        let mut command = script("postgres.sh");
        command.env("PG_BIN", &self.programs).arg(action).arg(&self.directory);
        command
    }
}

impl Deref for Cluster {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.script("stop").status();
        if std::thread::panicking() {
            eprintln!("the cluster is kept in {}", self.directory.display());
        } else {
            let _ = std::fs::remove_dir_all(&self.directory);
        }
    }
}
