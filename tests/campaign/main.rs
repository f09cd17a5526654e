//! The fault campaign: transfers between accounts, on main and through branches, mirrored to the
//! graph, while the servers, the worker, the merges and the network between them fail.
//!
//! A seed fixes the faults and the work of each client. How they interleave is left to the machine.

#[path = "../support/mod.rs"]
mod support;

#[path = "../mirror/oracle.rs"]
mod oracle;

mod bank;
mod faults;
mod hardships;
mod reader;
mod tellers;
mod timings;

use std::time::{Duration, Instant};

use bank::Bank;
use faults::{FAULTS, Fault, Kind};
use support::{Rng, eventually, for_seeds_side_by_side, private_memory, soaking};
use timings::Timings;

/// From the end of a passing fault until a new row is in the graph. Only the soak holds the mirror to it.
const RECOVERY: Duration = Duration::from_secs(5);

fn fault(name: &str) -> &'static Fault {
    FAULTS.iter().find(|fault| fault.name == name).unwrap()
}

/// Each kind of fault once, then the frequent ones, in a random order.
fn plan(rng: &mut Rng, count: usize) -> Vec<&'static Fault> {
    let weighted: Vec<_> =
        FAULTS.iter().flat_map(|fault| std::iter::repeat_n(fault, fault.weight)).collect();
    let more = std::iter::repeat_with(|| weighted[rng.usize(..weighted.len())]);
    let mut plan: Vec<_> = FAULTS.iter().chain(more).take(count).collect();
    rng.shuffle(&mut plan);
    plan
}

#[test]
fn no_fault_loses_doubles_or_tears_a_transaction() {
    let timings = Timings::default();
    let _print = scopeguard::guard(&timings, |timings| println!("{timings}"));
    // A campaign waits for half of its time, for a server to start or a delay to pass.
    let lanes = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(5));
    for_seeds_side_by_side(1, 10, lanes, |rng| {
        let plan = plan(rng, if soaking() { 100 } else { FAULTS.len() });
        let findings = Bank::open("").under_load(rng, |bank, rng| {
            for fault in plan {
                let mut is_prompt = || {
                    let start = Instant::now();
                    let recovery = bank.suffer(fault, rng);
                    timings.note(fault.name, recovery, start.elapsed());
                    recovery <= RECOVERY || fault.kind != Kind::Passing || !soaking()
                };
                // A busy machine can make one recovery late, but only the mirror makes them all.
                if !(0..3).any(|_| is_prompt()) {
                    bank.books.find(format!("three recoveries in a row were late: {}", fault.name));
                }
            }
        });
        assert!(findings.is_empty(), "{}", findings.join("\n"));
    });
}

/// The campaign notices when a mechanism is taken out.
#[track_caller]
fn fails_without(switch: &'static str, fault_name: &str, signs: &[&str]) {
    let findings = Bank::open(switch).under_load(&mut Rng::with_seed(1), |bank, rng| {
        for _ in 0..150 {
            bank.suffer(fault(fault_name), rng);
        }
    });
    assert!(
        signs.iter().any(|sign| findings.concat().contains(sign)),
        "without {switch}: {findings:#?}"
    );
}

#[test]
fn it_fails_without_the_fence() {
    fails_without(
        "no_fence",
        "update delayed past the next one",
        &["checkpoint went back", "applied twice"],
    );
}

#[test]
fn it_fails_without_the_replay_gate() {
    fails_without(
        "no_replay_gate",
        "kill before the slot's confirm",
        &["checkpoint went back", "applied twice", "DuplicatedKey"],
    );
}

#[test]
fn it_fails_without_the_claim() {
    fails_without(
        "no_claim",
        "race with a merge",
        &["lost transfer", "double merge", "does not match the ledger"],
    );
}

#[test]
fn it_fails_without_the_row_locks() {
    fails_without("no_row_locks", "race with a merge", &["does not match the ledger"]);
}

#[test]
fn its_reader_sees_half_a_transfer() {
    let findings = Bank::open("").under_load(&mut Rng::with_seed(1), |bank, rng| {
        for _ in 0..10 {
            bank.suffer(fault("race with a merge"), rng);
        }
        let _still = bank.counter.write();
        bank.db.session().run("SELECT ramal_wait()");
        bank.graph.cypher("MATCH (a:account) WITH a LIMIT 1 SET a.balance = a.balance - 1");
        eventually("a finding", || !bank.books.findings().is_empty());
    });
    assert!(findings[0].contains("the graph's total is 99999"), "{findings:#?}");
}

#[test]
#[ignore = "part of make soak"]
fn memory_does_not_grow_under_load() {
    let minutes = std::env::var("RAMAL_MINUTES").map_or(30, |text| text.parse().unwrap());
    let bank = Bank::open("");
    let findings = bank.under_load(&mut Rng::with_seed(1), |bank, _| {
        let (start, mut samples) = (Instant::now(), Vec::new());
        std::thread::sleep(Duration::from_secs(5));
        let mut pids = bank.db.session().rows("SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()");
        pids.push(bank.worker().to_string());
        assert!(pids.len() > 1);
        while start.elapsed() < Duration::from_secs(60 * minutes) {
            std::thread::sleep(Duration::from_secs(1));
            samples.push(pids.iter().map(|pid| private_memory(pid.parse().unwrap())).collect::<Vec<_>>());
        }
        // Caches fill in the first quarter.
        let quarters: Vec<_> = samples.chunks(samples.len().div_ceil(4)).collect();
        for (process, pid) in pids.iter().enumerate() {
            let least = |quarter: &&[Vec<f64>]| quarter.iter().map(|sample| sample[process]).fold(f64::MAX, f64::min);
            let floors: Vec<_> = quarters.iter().map(least).collect();
            let name = if process + 1 == pids.len() { "the worker" } else { "a backend" };
            println!("{name}, MB by quarter: {floors:.1?}");
            if floors[3] > floors[1] + 1.0 {
                bank.books.find(format!("{name} ({pid}) grew: {floors:.1?}"));
            }
        }
    });
    assert!(findings.is_empty(), "{}", findings.join("\n"));
}
