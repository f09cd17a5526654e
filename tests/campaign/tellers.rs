//! The load: transfers on main and through branches, and a record of what became of each.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, Ordering};

use crate::support::{Database, Rng, Session, SqlError};

/// What contention and injected faults make of a statement. Anything else is a finding.
const EXPECTED: [&str; 14] = [
    "08006", "57P01", "57P02", "57P03", "57014", "40001", "40P01", "55P03", "23503", "23505",
    "RM001", "RM002", "RM003", "RM004",
];

#[derive(Default)]
pub struct Books {
    last_id: AtomicI64,
    /// By transfer: where it was made, `main` or a branch, and whether its commit was acknowledged.
    transfers: Mutex<HashMap<i64, (String, bool)>>,
    merged: Mutex<HashSet<String>>,
    findings: Mutex<Vec<String>>,
}

impl Books {
    pub fn next_id(&self) -> i64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn find(&self, finding: String) {
        self.findings.lock().unwrap().push(finding);
    }

    pub fn findings(&self) -> Vec<String> {
        self.findings.lock().unwrap().clone()
    }

    /// Runs a transfer, given as `pay({id}, 1, 2)`, in a session that is in `place`.
    pub fn transfer(&self, session: &mut Session, place: &str, call: &str) -> Result<(), SqlError> {
        let id = self.next_id();
        let result = session.try_run(&format!("SELECT {}", call.replace("{id}", &id.to_string())));
        self.transfers.lock().unwrap().insert(id, (place.into(), result.is_ok()));
        result.map(drop)
    }

    /// Starts a branch with a name of its own, and enters it.
    pub fn begin(&self, session: &mut Session) -> Result<String, SqlError> {
        let branch = format!("b{}", self.next_id());
        session.try_run(&format!("SELECT ramal_begin('{branch}')"))?;
        Ok(branch)
    }

    pub fn merge(&self, session: &mut Session, branch: &str) -> Result<(), SqlError> {
        session.try_run(&format!("SELECT ramal_merge('{branch}')"))?;
        if !self.merged.lock().unwrap().insert(branch.into()) {
            self.find(format!("double merge of {branch}"));
        }
        Ok(())
    }

    pub fn has_merges(&self) -> bool {
        !self.merged.lock().unwrap().is_empty()
    }

    pub fn excuse(&self, result: &Result<(), SqlError>) {
        if let Err(error) = result
            && !EXPECTED.contains(&error.code.as_str())
        {
            self.find(format!("unexpected error: {error}"));
        }
    }

    /// One piece of work, on a connection that is made again after it broke.
    pub fn work(&self, db: &Database, connection: &mut Option<Session>, rng: &mut Rng) {
        let Some(mut session) = connection.take().or_else(|| db.try_connect("postgres", "").ok())
        else {
            return;
        };
        let result = if rng.bool() {
            self.transfer(&mut session, "main", &random_call(rng))
        } else {
            self.in_branch(&mut session, rng)
        };
        self.excuse(&result);
        if result.is_ok() || session.try_run("SELECT ramal_checkout('main')").is_ok() {
            *connection = Some(session);
        }
    }

    fn in_branch(&self, session: &mut Session, rng: &mut Rng) -> Result<(), SqlError> {
        let branch = self.begin(session)?;
        let mut result =
            (0..rng.u32(1..4)).try_for_each(|_| self.transfer(session, &branch, &random_call(rng)));
        if result.is_ok() && rng.u32(..8) > 0 {
            result = self.merge(session, &branch);
            if result.is_ok() {
                return result;
            }
        }
        self.excuse(&result);
        session.try_run(&format!("SELECT ramal_discard('{branch}')")).map(drop)
    }

    /// With the load stopped, holds main against the record. Returns the transfers and the merges.
    pub fn audit(&self, session: &mut Session) -> (usize, usize) {
        let landed: HashSet<_> = session.rows("SELECT id FROM transfer").into_iter().collect();
        let merged: HashSet<_> = session
            .rows("SELECT name FROM ramal.branches WHERE status = 'merged'")
            .into_iter()
            .collect();
        for (id, (place, acknowledged)) in self.transfers.lock().unwrap().iter() {
            match (place == "main" || merged.contains(place), landed.contains(&id.to_string())) {
                (true, false) if *acknowledged => {
                    self.find(format!("lost transfer {id}, made in {place}"))
                }
                (false, true) => {
                    self.find(format!("transfer {id} is on main, and {place} is not merged"))
                }
                _ => {}
            }
        }
        for branch in self.merged.lock().unwrap().difference(&merged) {
            self.find(format!("lost merge of {branch}"));
        }
        for number in session.rows("SELECT * FROM unbalanced") {
            self.find(format!("account {number} does not match the ledger"));
        }
        for branch in session.rows("SELECT name FROM ramal.branches WHERE status = 'claimed'") {
            self.find(format!("{branch} is still claimed"));
        }
        (landed.len(), merged.len())
    }
}

fn random_call(rng: &mut Rng) -> String {
    let function = ["pay_and_rekey", "pay_all_and_close"].get(rng.usize(..10)).unwrap_or(&"pay");
    format!("{function}({{id}}, {}, {})", rng.u32(1..=100), rng.u32(1..=100))
}
