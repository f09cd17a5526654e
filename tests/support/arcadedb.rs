//! ArcadeDB servers: the sandbox's, and private ones to stop, freeze, kill and restore.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::{alive, copy_directory, private_path, read, sandbox, script};
use super::{eventually, output, signal};

/// Where a server listens, and the password of its user `root`.
#[derive(Clone)]
pub struct ArcadeEndpoint {
    pub url: String,
    pub port: u16,
    pub password: String,
}

/// A server of one test's own, killed when dropped. It keeps its address across restarts.
pub struct ArcadeDb {
    pub directory: PathBuf,
    endpoint: ArcadeEndpoint,
    options: Vec<String>,
}

impl ArcadeEndpoint {
    pub fn shared() -> Self {
        Self::at(&sandbox().join("arcadedb"))
    }

    fn at(directory: &Path) -> Self {
        let port = read(directory.join("port")).trim().parse().unwrap();
        Self {
            url: format!("http://127.0.0.1:{port}"),
            port,
            password: read(directory.join("password")),
        }
    }

    /// The lines of postgresql.conf that point a cluster here.
    pub fn settings(&self) -> String {
        format!(
            "ramal.arcadedb_url = '{}'\nramal.arcadedb_password = '{}'",
            self.url, self.password
        )
    }

    /// Drops a database if it exists.
    pub fn drop_database(&self, name: &str) {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--noproxy", "*", "--max-time", "30", "--user"]);
        curl.arg(format!("root:{}", self.password));
        curl.arg("--data").arg(format!(r#"{{"command": "drop database {name}"}}"#));
        let _ = curl.arg(format!("{}/api/v1/server", self.url)).output();
    }
}

impl ArcadeDb {
    pub fn new() -> Self {
        Self::with_options(&[])
    }

    /// `options` go to Java: `-Darcadedb.server.httpSessionExpireTimeout=1`.
    pub fn with_options(options: &[&str]) -> Self {
        let directory = private_path("arcadedb");
        // The quick compiler alone, as these servers are short-lived.
        let defaults = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx3g"];
        let options: Vec<String> =
            defaults.iter().chain(options).map(|&option| option.into()).collect();
        output(script("arcadedb.sh").arg("start").arg(&directory).args(&options));
        Self { endpoint: ArcadeEndpoint::at(&directory), directory, options }
    }

    pub fn start(&self) {
        output(script("arcadedb.sh").arg("start").arg(&self.directory).args(&self.options));
    }

    /// A clean shutdown.
    pub fn stop(&self) {
        output(script("arcadedb.sh").arg("stop").arg(&self.directory));
    }

    /// `kill -9`, if it is running.
    pub fn kill(&self) {
        let running = script("arcadedb.sh").arg("running").arg(&self.directory).status();
        if running.unwrap().success() {
            let pid = self.pid();
            signal(pid, libc::SIGKILL);
            eventually("ArcadeDB to die", || !alive(pid));
        }
    }

    /// It keeps its connections and answers nothing, until `thaw`.
    pub fn freeze(&self) {
        signal(self.pid(), libc::SIGSTOP);
    }

    pub fn thaw(&self) {
        signal(self.pid(), libc::SIGCONT);
    }

    /// Stops, copies all databases for `restore`, and starts again.
    pub fn back_up(&self) {
        self.copy_while_stopped("databases", "backup");
    }

    /// Stops, puts back what `back_up` copied, and starts again.
    pub fn restore(&self) {
        self.copy_while_stopped("backup", "databases");
    }

    pub fn pid(&self) -> i32 {
        read(self.directory.join("pid")).trim().parse().unwrap()
    }

    fn copy_while_stopped(&self, from: &str, to: &str) {
        self.stop();
        copy_directory(&self.directory.join(from), &self.directory.join(to));
        self.start();
    }
}

impl Deref for ArcadeDb {
    type Target = ArcadeEndpoint;

    fn deref(&self) -> &ArcadeEndpoint {
        &self.endpoint
    }
}

impl Drop for ArcadeDb {
    fn drop(&mut self) {
        self.kill();
        if !std::thread::panicking() {
            let _ = std::fs::remove_dir_all(&self.directory);
        }
    }
}
