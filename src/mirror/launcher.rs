//! The launcher starts a worker for each post on the board.
//!
//! It cannot see into a database, so it has a worker look into each once. One that finds no mappings leaves.

use super::board::{self, Phase, Post};
use super::decode::slot;
use super::fault::Reason;
use super::{watch, worker};
use crate::pg::value::Timestamp;
use crate::pg::worker::{self as process, worker_main};
use crate::pg::{Oid, backend, wal};
use std::collections::HashSet;
use std::time::Duration;

/// How soon a database that was made from a template is noticed.
const IDLE_SLEEP: Duration = Duration::from_secs(5);
const BUSY_SLEEP: Duration = Duration::from_millis(100);
/// How long a worker has to come up before another is started.
const START_MICROSECONDS: i64 = 1_000_000;

/// After so many, the launcher watches the WAL limit in the worker's stead.
const FAILED_LAUNCHES: u32 = 3;

worker_main!(ramal_launcher_main = main);

pub fn register() {
    if !backend::is_upgrading() {
        process::keep_running("ramal launcher", "ramal_launcher_main");
    }
}

fn main(_: Oid) {
    process::connect(Oid::INVALID);
    board::launcher().point_at_me();
    let mut seen = HashSet::new();
    loop {
        process::reload_settings(false);
        let unmanned: Vec<_> = board::posts().filter(|(_, post)| post.details().pid == 0).collect();
        let databases = process::transaction(process::databases);
        for &(database, post) in unmanned.iter().filter(|(_, post)| post.details().held_by == 0) {
            match databases.iter().find(|(found, _)| *found == database) {
                Some((_, true)) => launch(database, post),
                Some(_) if slot::state(database).is_some() => launch(database, post),
                _ => _ = board::vacate(database, |details| details.pid == 0),
            }
        }
        seen.retain(|database| databases.iter().any(|(found, _)| found == database));
        for &(database, is_open) in &databases {
            // One at a time, as each takes a worker's place; but a slot keeps WAL, and cannot wait.
            let is_turn = || {
                is_open && board::posts().all(|(_, post)| post.details().phase != Phase::Starting)
            };
            if !seen.contains(&database)
                && (slot::state(database).is_some() || is_turn())
                && board::summon(database).is_some()
            {
                seen.insert(database);
            }
        }
        process::sleep(if unmanned.is_empty() { IDLE_SLEEP } else { BUSY_SLEEP }, None);
    }
}

fn launch(database: Oid, post: &Post) {
    let now = Timestamp::now().0;
    if now < post.details().launch_after {
        return;
    }
    let details = post.update(|details| {
        details.launch_after = now + START_MICROSECONDS;
        details.launches = details.launches.saturating_add(1);
    });
    if !worker::start(database) {
        post.set_fault(Reason::NoFreeWorker.into());
    }
    // Whatever keeps a worker from running must not fill the disk.
    if details.launches > FAILED_LAUNCHES && watch::retains_too_much(database) {
        post.update(|details| details.released_at = Some(wal::flushed()));
        watch::give_up_slot(database);
    }
}
