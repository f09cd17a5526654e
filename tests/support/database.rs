//! A database for one test, with its roles.

use std::fmt;
use std::process::Command;
use std::sync::Mutex;

use super::process::unique;
use super::{ArcadeEndpoint, Server, Session, SqlError, output};

/// Dropped with its roles and its graph when the test passes, and kept for a look when it fails.
pub struct Database {
    pub server: Server,
    pub name: String,
    roles: Mutex<Vec<String>>,
    owned: bool,
}

/// A role that can log in. It displays as its name, for use in `format!`.
#[derive(Clone, Debug)]
pub struct Role {
    pub name: String,
}

impl Database {
    /// A new database with the extension, in the shared cluster.
    pub fn new() -> Self {
        Server::shared().database()
    }

    /// The same after running `sql` as the superuser.
    #[track_caller]
    pub fn with(sql: &str) -> Self {
        let database = Self::new();
        database.session().run(sql);
        database
    }

    /// A new database without the extension. `options` are those of CREATE DATABASE.
    pub fn create(server: &Server, options: &str) -> Self {
        let name = unique("test");
        server.session().run(&format!("CREATE DATABASE {name} {options}"));
        Self { server: server.clone(), name, roles: Mutex::default(), owned: true }
    }

    /// This database in a standby or a copy of its cluster.
    pub fn on(&self, server: &Server) -> Self {
        Self {
            server: server.clone(),
            name: self.name.clone(),
            roles: Mutex::default(),
            owned: false,
        }
    }

    /// A session of the superuser.
    #[track_caller]
    pub fn session(&self) -> Session {
        self.try_connect("postgres", "").unwrap()
    }

    #[track_caller]
    pub fn session_as(&self, role: &Role) -> Session {
        self.try_connect(&role.name, "").unwrap()
    }

    /// `options` is as in a connection string: `-c ramal.branch=x`.
    pub fn try_connect(&self, user: &str, options: &str) -> Result<Session, SqlError> {
        self.server.try_connect(&self.name, user, options)
    }

    /// A new role without privileges, named `prefix` and a unique suffix.
    pub fn role(&self, prefix: &str) -> Role {
        let name = unique(prefix);
        let password = &self.server.password;
        self.server.session().run(&format!("CREATE ROLE {name} LOGIN PASSWORD '{password}'"));
        self.roles.lock().unwrap().push(name.clone());
        Role { name }
    }

    /// A client program, such as `psql`, `pg_dump` or `pgbench`, set to connect here.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.server.command(program);
        command.env("PGDATABASE", &self.name);
        command
    }

    /// Runs a client program that must succeed, and returns what it printed.
    #[track_caller]
    pub fn tool(&self, program: &str, arguments: &[&str]) -> String {
        output(self.command(program).args(arguments))
    }

    /// Runs a script in psql, up to its first error, and returns what it printed.
    #[track_caller]
    pub fn psql(&self, script: &str) -> String {
        let file = super::process::private_path("script");
        std::fs::write(&file, script).unwrap();
        output(self.command("psql").args(["-X", "-v", "ON_ERROR_STOP=1", "-f"]).arg(file))
    }

    /// A new database in the same cluster, made by `pg_dump` and psql.
    #[track_caller]
    pub fn dump_and_restore(&self) -> Self {
        let copy = self.server.plain_database();
        copy.psql(&self.tool("pg_dump", &[]));
        copy
    }

    fn remove(&self) -> Result<(), SqlError> {
        let mut session = self.server.try_connect("postgres", "postgres", "")?;
        session.try_run(&format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", self.name))?;
        for role in self.roles.lock().unwrap().iter() {
            session.try_run(&format!("DROP ROLE IF EXISTS {role}"))?;
        }
        Ok(())
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("database {} is kept in {}", self.name, self.server.directory.display());
        } else if self.owned {
            // A test may end with its private cluster stopped, or a role still in use elsewhere.
            let _ = self.remove();
            ArcadeEndpoint::shared().drop_database(&self.name);
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}
