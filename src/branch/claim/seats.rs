//! Using a branch without the lock manager, in which all its transactions would contend for one lock.
//!
//! A backend that has had a branch's use lock, and has seen no attempt to claim the branch since, only names its
//! transaction in a *seat* of its own. A claimant that has the use lock counts its attempt, and then waits for each
//! transaction that it finds seated. Each side writes before it reads, so one of them always sees the other.

use super::PREPARED_LOCK;
use crate::branch::record::BranchId;
use crate::branch::version::{self, Subject, Version};
use crate::pg::backend::Local;
use crate::pg::lock::{Advisory, Mode, Until, VirtualTransaction};
use crate::pg::shared::Shared;
use crate::pg::{two_phase, worker};
use std::cell::Cell;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// A digest of the branch, then the transaction's number. It stays when that ends: a wait for it is then over at once.
#[derive(Default)]
#[repr(align(64))]
struct Seat(AtomicU64);

/// Backends with higher numbers always take the lock.
const COUNT: u32 = 2048;

static SEATS: Shared<Seat> = Shared::array(c"ramal seats", COUNT as usize);
/// The branch whose use lock this backend had last, with its claims until then.
static UNCLAIMED: Local<Cell<Option<(BranchId, Version)>>> = Local::cell(None);
static SEATED: Local<Cell<Option<BranchId>>> = Local::cell(None);

pub fn install() {
    SEATS.reserve();
    // The backend moves on, and its seat with it.
    two_phase::before_prepare(|| {
        SEATED
            .get()
            .inspect(|&branch| prepared(branch).wait_for(Mode::Shared, Until::TransactionEnds));
    });
}

fn prepared(branch: BranchId) -> Advisory {
    Advisory::new(PREPARED_LOCK, branch.0)
}

fn seat_of(backend: u32) -> &'static AtomicU64 {
    &SEATS.for_hash(backend.into()).0
}

/// Two branches with one digest would only have a claimant wait for too many.
fn digest(branch: BranchId) -> u64 {
    rustc_hash::FxBuildHasher.hash_one((worker::database(), branch)) >> 32
}

pub fn is_seated(branch: BranchId) -> bool {
    SEATED.get() == Some(branch)
}

/// Until the transaction ends. It has one seat, so a second branch needs the lock.
pub fn try_sit(branch: BranchId) -> bool {
    let me = VirtualTransaction::current();
    let is_unclaimed =
        || UNCLAIMED.get().is_some_and(|(known, claims)| known == branch && claims.is_current());
    if SEATED.get().is_none() && me.backend < COUNT && is_unclaimed() {
        seat_of(me.backend).store(digest(branch) << 32 | u64::from(me.number), SeqCst);
        match is_unclaimed() {
            true => SEATED.set(Some(branch)),
            false => seat_of(me.backend).store(0, SeqCst),
        }
    }
    is_seated(branch)
}

/// `take_lock` tries a use lock that this session does not have in any mode. Its success admits later transactions.
pub fn earn(branch: BranchId, take_lock: impl FnOnce() -> bool) -> bool {
    let claims = Version::of(Subject::Claims(branch));
    let is_taken = take_lock();
    UNCLAIMED.set(claims.filter(|_| is_taken).map(|claims| (branch, claims)));
    is_taken
}

pub fn leave() {
    SEATED.set(None);
}

/// Sends every backend back to the use lock.
pub fn revoke(branch: BranchId) {
    version::advance(Subject::Claims(branch));
}

/// For a claimant that has the use lock: waits for all other transactions in the branch.
pub fn clear(branch: BranchId) {
    revoke(branch);
    let (me, digest) = (VirtualTransaction::current(), digest(branch));
    for backend in
        (0..COUNT.min(VirtualTransaction::backends())).filter(|&other| other != me.backend)
    {
        let seat = seat_of(backend).load(SeqCst);
        if seat != 0 && seat >> 32 == digest {
            VirtualTransaction { backend, number: seat as u32 }.wait();
        }
    }
    prepared(branch).wait_for(Mode::Exclusive, Until::TransactionEnds);
    prepared(branch).release(Mode::Exclusive, Until::TransactionEnds);
}
