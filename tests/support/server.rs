//! The address of a Postgres cluster: the sandbox's, or a private one.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::{read, sandbox};
use super::{Database, Session, SqlError, eventually};

#[derive(Clone)]
pub struct Server {
    pub directory: PathBuf,
    pub port: u16,
    /// Of the superuser `postgres`, and of every role that the tests make.
    pub password: String,
}

impl Server {
    /// The cluster that tests share. One that restarts it or changes its settings takes a `Cluster`.
    pub fn shared() -> Self {
        Self::at(&sandbox().join("postgres"))
    }

    pub(super) fn at(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            port: read(directory.join("port")).trim().parse().unwrap(),
            password: read(directory.join("password")),
        }
    }

    /// A new database with the extension.
    pub fn database(&self) -> Database {
        let database = self.plain_database();
        database.session().run("CREATE EXTENSION ramal");
        database
    }

    /// A new database without it.
    pub fn plain_database(&self) -> Database {
        Database::create(self, "")
    }

    /// The superuser in the database `postgres`.
    pub fn session(&self) -> Session {
        self.try_connect("postgres", "postgres", "").unwrap()
    }

    /// `options` is as in a connection string: `-c ramal.branch=x`.
    pub fn try_connect(
        &self,
        database: &str,
        user: &str,
        options: &str,
    ) -> Result<Session, SqlError> {
        let mut config = postgres::Config::new();
        config.host("127.0.0.1").port(self.port).dbname(database);
        config.user(user).password(&self.password);
        if !options.is_empty() {
            config.options(options);
        }
        Session::connect(config)
    }

    /// A client program, such as `psql` or `pg_dumpall`, set to connect here as the superuser.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PGPORT", self.port.to_string()).env("PGPASSWORD", &self.password);
        command
    }

    /// Waits until the cluster takes connections, as after the crash of a backend.
    #[track_caller]
    pub fn wait_until_ready(&self) {
        eventually("Postgres to take connections", || {
            self.try_connect("postgres", "postgres", "").is_ok()
        });
    }

    pub fn data_directory(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// The whole server log.
    pub fn log(&self) -> String {
        read(self.directory.join("log"))
    }

    /// The log's lines that tell of a crash or a failed assertion.
    pub fn crashes(&self) -> Vec<String> {
        let signs = ["was terminated by signal", "TRAP:", "PANIC:"];
        let log = self.log();
        let lines = log.lines().filter(|line| signs.iter().any(|sign| line.contains(sign)));
        lines.map(String::from).collect()
    }

    pub fn major_version(&self) -> u32 {
        read(self.data_directory().join("PG_VERSION")).trim().parse().unwrap()
    }
}
