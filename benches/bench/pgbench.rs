//! Short pgbench runs, with prepared statements and enough clients to fill two cores.

use std::process::Stdio;

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

use crate::support::{Database, Server, scratch_directory};

pub const CLIENTS: u32 = 4;
/// One pgbench for each core.
const LANES: usize = 2;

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
        std::thread::scope(|scope| {
            let lanes =
                cores().map(|core| scope.spawn(move || self.run_on(core, database, branch)));
            lanes.into_iter().map(|lane| lane.join().unwrap()).sum()
        })
    }

    /// A client shares its core with its backends. Left to the scheduler, the rate jumps by half as they pair up or part.
    fn run_on(&self, core: usize, database: &Database, branch: &str) -> f64 {
        let (name, clients) = (format!("pgbench on core {core}"), CLIENTS / LANES as u32);
        let checkout =
            if branch == "main" { String::new() } else { format!("-c ramal.branch={branch}") };
        let mut pgbench = database.command("pgbench");
        pgbench
            .env("PGOPTIONS", format!("-c synchronous_commit=off {checkout}"))
            .env("PGAPPNAME", &name);
        pgbench.args(["--no-vacuum", "--protocol=prepared", &self.script]);
        pgbench
            .args([format!("--client={clients}"), format!("--transactions={}", self.transactions)]);
        let mut watcher = database.session();
        let mut pgbench = pgbench.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        pin(pgbench.id(), core);
        let running = format!(
            "SELECT pid FROM pg_stat_activity WHERE application_name = '{name}' AND query <> ''"
        );
        let backends = std::iter::repeat_with(|| watcher.rows(&running))
            .find(|pids| pids.len() == clients as usize || pgbench.try_wait().unwrap().is_some());
        backends.into_iter().flatten().for_each(|pid| pin(pid.parse().unwrap(), core));

        let output = pgbench.wait_with_output().unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let all = clients * self.transactions;
        assert!(printed.contains(&format!("actually processed: {all}/{all}")), "{printed}");
        let (_, rate) = printed.split_once("tps = ").unwrap();
        rate.split(' ').next().unwrap().parse().unwrap()
    }
}

fn cores() -> [usize; LANES] {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    [(); LANES].map(|()| cores.next().expect("two cores"))
}

fn pin(process: u32, core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    // It may have ended.
    _ = sched_setaffinity(Pid::from_raw(process as i32), &only);
}
