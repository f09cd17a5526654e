//! Counters in shared memory that tell a backend when what it remembers of a branch is out of date.
//!
//! A writer counts after its row is in the index and before it commits. A reader takes the version first, and then
//! reads the rows, uncommitted ones too. So for as long as the version stays, it knows of every row that a snapshot
//! can see. Subjects share counters, which only costs a needless reading.

use super::record::{BranchId, Content};
use crate::pg::shared::Shared;
use crate::pg::{Oid, backend, worker};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

static COUNTERS: Shared<AtomicU64> = Shared::array(c"ramal versions", 1 << 14);

pub fn reserve() {
    COUNTERS.reserve();
}

#[derive(Clone, Copy, Hash)]
pub enum Subject {
    /// A table's rows in `ramal.branch_table`.
    Touches(Content, Oid),
    /// The keys that hide main's rows of a table.
    Shadows(Content, Oid),
    /// The attempts to claim a branch.
    Claims(BranchId),
}

#[derive(Clone, Copy)]
pub struct Version {
    counter: &'static AtomicU64,
    count: u64,
}

impl Version {
    /// `None` on a standby, where rows arrive uncounted.
    pub fn of(subject: Subject) -> Option<Self> {
        let counter = counter(subject);
        (!backend::in_recovery()).then(|| Self { counter, count: counter.load(SeqCst) })
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.counter.load(SeqCst) == self.count
    }
}

pub fn advance(subject: Subject) {
    counter(subject).fetch_add(1, SeqCst);
}

fn counter(subject: Subject) -> &'static AtomicU64 {
    COUNTERS.for_hash(rustc_hash::FxBuildHasher.hash_one((worker::database(), subject)))
}
