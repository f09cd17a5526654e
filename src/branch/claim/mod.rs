//! Who is using a branch, and who holds it still.
//!
//! Two advisory locks stand for each branch. Every transaction in it shares the *use* lock, or has a seat that
//! counts as much, and never waits for either. A claimant takes the *claim* lock, or fails at once, and then waits
//! for the use lock and the seats. Nothing is stored, so an error, a rollback or the death of a session ends a claim
//! with no one to clean up.

mod seats;

pub use seats::{install, leave as leave_seat};

use super::errors::{not_found, not_open};
use super::record::{Branch, BranchId, FINISHED_HINT};
use super::settings;
use crate::pg::backend::{self, Local};
use crate::pg::faults;
use crate::pg::lock::{Advisory, Mode, ReleasedOnError, Until};
use crate::pg::relation::for_transaction;
use std::cell::RefCell;
use std::rc::Rc;

/// The view `ramal.branches` looks for this number in `pg_locks`.
const CLAIM_LOCK: u16 = 29001;
const USE_LOCK: u16 = 29002;
pub const STORAGE_LOCK: u16 = 29003;
pub const NUMBER_LOCK: u16 = 29004;
/// Shared by the prepared transactions that had a seat.
const PREPARED_LOCK: u16 = 29005;

/// The branches that `ramal_claim` has claimed. `DISCARD ALL` releases their locks behind this list's back.
static CLAIMED: Local<RefCell<Vec<BranchId>>> = Local::new(Vec::new());

fn locks(branch: &Branch) -> [Advisory; 2] {
    [CLAIM_LOCK, USE_LOCK].map(|class| Advisory::new(class, branch.id.0))
}

fn refuse(branch: &Branch) -> ! {
    let hint = "Another session has claimed it. It is open again if that merge fails or the claim is released.";
    not_open(&branch.name, "is being merged", hint).raise()
}

/// The branch as it is now that a lock on it is held.
fn current(branch: &Branch) -> Rc<Branch> {
    if branch.is_finished() {
        return Rc::new(branch.clone());
    }
    backend::accept_changes();
    let newest = Branch::named(&branch.name).unwrap_or_else(|| not_found(&branch.name).raise());
    if newest.id != branch.id {
        not_open(&branch.name, "has finished", FINISHED_HINT).raise();
    }
    newest
}

/// Keeps claimants waiting until this transaction ends. The branch has just been read.
pub fn share(branch: Rc<Branch>) -> Rc<Branch> {
    if seats::try_sit(branch.id) {
        return branch;
    }
    let [_, in_use] = locks(&branch);
    let take = || for_transaction(|| in_use.try_take(Mode::Shared, Until::TransactionEnds));
    // A session gets a lock that it has already, whoever is claiming.
    let is_mine = [Mode::Shared, Mode::Exclusive].into_iter().any(|mode| in_use.is_mine(mode));
    let is_shared = if is_mine { take() } else { seats::earn(branch.id, take) };
    if !is_shared {
        refuse(&branch);
    }
    current(&branch)
}

/// Keeps claimants waiting while `body` runs.
pub fn while_shared<T>(branch: &Branch, body: impl FnOnce(&Branch) -> T) -> T {
    if seats::is_seated(branch.id) {
        return body(&current(branch));
    }
    let [_, in_use] = locks(branch);
    if !in_use.try_take(Mode::Shared, Until::TransactionEnds) {
        refuse(branch);
    }
    let result = body(&current(branch));
    in_use.release(Mode::Shared, Until::TransactionEnds);
    result
}

/// A branch that this transaction has claimed. Postgres reports an error before it rolls back, so a failure lets
/// go here: whoever hears of it finds the branch open.
pub struct Held {
    branch: Rc<Branch>,
    _locks: Vec<ReleasedOnError>,
}

impl std::ops::Deref for Held {
    type Target = Branch;
    fn deref(&self) -> &Branch {
        &self.branch
    }
}

/// Claims the branch until this transaction ends or fails, taking over the session's claim if there is one.
pub fn take(branch: &Branch) -> Held {
    if faults::switched_on("no_claim") {
        return Held { branch: current(branch), _locks: Vec::new() };
    }
    let held = is_held(branch);
    let [claim, in_use] = locks(branch);
    if !claim.try_take(Mode::Exclusive, Until::TransactionEnds) {
        refuse(branch);
    }
    let claim = claim.released_on_error(Mode::Exclusive);
    // So that newcomers are refused while this waits. `clear` revokes what was earned in between.
    seats::revoke(branch.id);
    let in_use = settings::with_lock_timeout(|| {
        in_use.wait_for(Mode::Exclusive, Until::TransactionEnds);
        let in_use = in_use.released_on_error(Mode::Exclusive);
        seats::clear(branch.id);
        in_use
    });
    let _locks = vec![in_use, claim];
    if held {
        release(branch);
    }
    Held { branch: current(branch), _locks }
}

/// Turns the claim that [`take`] has just made into one that outlasts the transaction.
pub fn keep(branch: Held) {
    for lock in locks(&branch) {
        lock.wait_for(Mode::Exclusive, Until::Released);
        lock.release(Mode::Exclusive, Until::TransactionEnds);
    }
    CLAIMED.borrow_mut().push(branch.id);
}

pub fn release(branch: &Branch) {
    if is_held(branch) {
        CLAIMED.borrow_mut().retain(|&id| id != branch.id);
        locks(branch).iter().rev().for_each(|lock| lock.release(Mode::Exclusive, Until::Released));
    } else {
        while_shared(branch, |_| ());
    }
}

pub fn is_held(branch: &Branch) -> bool {
    let mut claimed = CLAIMED.borrow_mut();
    claimed.retain(|id| Advisory::new(CLAIM_LOCK, id.0).is_mine(Mode::Exclusive));
    claimed.contains(&branch.id)
}

pub fn refuse_if_held(branch: &Branch) {
    if is_held(branch) {
        not_open(
            &branch.name,
            "is claimed by this session",
            "Merge it, or call ramal_release first.",
        )
        .raise();
    }
}
