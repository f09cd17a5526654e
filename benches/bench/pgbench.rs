//! Short pgbench runs, with prepared statements and enough clients to fill the cores.

use crate::support::{Database, Server, output, scratch_directory};

pub const CLIENTS: u32 = 4;

/// pgbench's tables, with 500,000 accounts.
pub fn database(server: &Server) -> Database {
    initialized(server.database())
}

pub fn initialized(database: Database) -> Database {
    database.tool("pgbench", &["--initialize", "--init-steps=dtGvp", "--scale=5", "--quiet"]);
    database
}

/// A script and the number of times that each client runs it.
pub struct Load {
    script: String,
    pub transactions: u32,
}

impl Load {
    pub fn builtin(name: &str, transactions: u32) -> Self {
        Self { script: format!("--builtin={name}"), transactions }
    }

    pub fn script(text: &str, transactions: u32) -> Self {
        let path = scratch_directory().join("script.sql");
        std::fs::write(&path, text).unwrap();
        Self { script: format!("--file={}", path.display()), transactions }
    }

    /// Transactions a second, in this branch or on `main`. Each must succeed.
    pub fn run(&self, database: &Database, branch: &str) -> f64 {
        let mut pgbench = database.command("pgbench");
        let checkout =
            if branch == "main" { String::new() } else { format!("-c ramal.branch={branch}") };
        pgbench.env("PGOPTIONS", format!("-c synchronous_commit=off {checkout}"));
        pgbench.args(["--no-vacuum", "--protocol=prepared", "--jobs=2", &self.script]);
        pgbench
            .args([format!("--client={CLIENTS}"), format!("--transactions={}", self.transactions)]);
        let printed = output(&mut pgbench);
        let all = CLIENTS * self.transactions;
        assert!(printed.contains(&format!("actually processed: {all}/{all}")), "{printed}");
        let (_, rate) = printed.split_once("tps = ").unwrap();
        rate.split(' ').next().unwrap().parse().unwrap()
    }
}
