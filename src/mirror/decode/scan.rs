//! Reading a table's rows under a snapshot, below privileges, policies and the planner.

use super::Tuple;
use crate::mirror::fault::{Reason, Result};
use crate::pg::memory::Scratch;
use crate::pg::{Oid, RowChange, worker};
use pgrx::pg_sys::{self, ScanDirection::ForwardScanDirection};
use std::cell::Cell;
use std::ptr::null_mut;

const LOCK: i32 = pg_sys::AccessShareLock as i32;

thread_local! {
    static SCANNED: Cell<Option<u32>> = const { Cell::new(None) };
}

/// Whether DDL is waiting for the table that the worker is reading, with the table's writers queued behind it.
pub fn is_in_the_way() -> bool {
    let Some(relation) = SCANNED.get() else { return false };
    let tag = pg_sys::LOCKTAG {
        locktag_field1: worker::database().to_u32(),
        locktag_field2: relation,
        locktag_type: pg_sys::LockTagType::LOCKTAG_RELATION as u8,
        locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
        ..Default::default()
    };
    let is_waiting = |lock: &pg_sys::LockInstanceData| {
        let on = lock.locktag;
        lock.waitLockMode == pg_sys::AccessExclusiveLock as i32
            && (on.locktag_type, on.locktag_field1, on.locktag_field2)
                == (tag.locktag_type, tag.locktag_field1, relation)
    };
    // SAFETY: the list is a copy with that many entries. LockHasWaiters would crash on a fast-path lock like this
    // one; the count is zero as long as all locks on the table are of that kind.
    unsafe {
        pg_sys::LockWaiterCount(&tag) > 0
            && Scratch::new().keep(|| {
                let all = &*pg_sys::GetLockStatusData();
                std::slice::from_raw_parts(all.locks, all.nelements as usize).iter().any(is_waiting)
            })
    }
}

pub struct Snapshot(pg_sys::Snapshot);

impl Snapshot {
    pub(super) fn of_transaction<T>(body: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: the caller is in a transaction.
        Self::while_active(unsafe { pg_sys::GetTransactionSnapshot() }, body)
    }

    /// All that is committed now, and nothing that the caller has written. Call in a transaction.
    pub fn of_commits<T>(body: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: as above.
        Self::while_active(unsafe { pg_sys::GetLatestSnapshot() }, body)
    }

    fn while_active<T>(snapshot: pg_sys::Snapshot, body: impl FnOnce(&Self) -> T) -> T {
        // SAFETY: the copy is this function's own to change, and lives until it is popped, here or by an abort.
        unsafe {
            pg_sys::PushCopiedSnapshot(snapshot);
            let copy = pg_sys::GetActiveSnapshot();
            (*copy).curcid = 0;
            let result = body(&Self(copy));
            pg_sys::PopActiveSnapshot();
            result
        }
    }

    /// Visits the rows of one leaf table, and locks it only meanwhile. Fails if its rows are no longer in
    /// `file`: after a rewrite or a TRUNCATE, an older snapshot finds a table empty.
    pub fn scan(
        &self,
        leaf: u32,
        file: u32,
        visit: &mut dyn FnMut(Tuple) -> Result<()>,
    ) -> Result<()> {
        Self::scan_under(self.0, leaf, file, &|_| true, visit)
    }

    /// The same for the row versions that were written too late for this snapshot, whatever became of them since.
    /// None has been pruned, as the snapshot holds vacuum back.
    pub fn scan_later(
        &self,
        leaf: u32,
        file: u32,
        visit: &mut dyn FnMut(Tuple) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the scan has the tuple's page pinned. A commit can reach the graph before it is marked as one.
        let is_later = |tuple: &pg_sys::HeapTupleData| unsafe {
            let xmin = pg_sys::htup::HeapTupleHeaderGetXmin(tuple.t_data);
            pg_sys::XidInMVCCSnapshot(xmin, self.0) && !pg_sys::TransactionIdDidAbort(xmin)
        };
        Self::scan_under(&raw mut pg_sys::SnapshotAnyData, leaf, file, &is_later, visit)
    }

    fn scan_under(
        snapshot: pg_sys::Snapshot,
        leaf: u32,
        file: u32,
        is_wanted: &dyn Fn(&pg_sys::HeapTupleData) -> bool,
        visit: &mut dyn FnMut(Tuple) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: a heap scan of a locked table; each tuple is used before the next is fetched.
        unsafe {
            let relation = pg_sys::try_table_open(Oid::from(leaf), LOCK);
            if relation.is_null() {
                return Err(Reason::Interrupted.into());
            }
            let is_same = (*(*relation).rd_rel).relfilenode == file.into();
            let mut outcome = if is_same { Ok(()) } else { Err(Reason::Interrupted.into()) };
            // From the first block, so that rows arrive in the order in which they were written.
            let scan =
                pg_sys::table_beginscan_strat(relation, snapshot, 0, null_mut(), true, false);
            SCANNED.set(Some(leaf));
            while outcome.is_ok()
                && let Some(tuple) = pg_sys::heap_getnext(scan, ForwardScanDirection).as_ref()
            {
                if is_wanted(tuple) {
                    outcome = visit(Tuple::from_heap(relation, tuple));
                }
            }
            SCANNED.set(None);
            pg_sys::table_endscan(scan);
            pg_sys::table_close(relation, LOCK);
            outcome
        }
    }
}

/// Passes on the row before and after a change in a branch.
pub fn with_tuples<T>(
    change: &RowChange,
    body: impl FnOnce(Option<Tuple>, Option<Tuple>) -> T,
) -> T {
    // SAFETY: the tuples of a `RowChange` are live, and have the row type of its table.
    unsafe {
        let relation = pg_sys::table_open(change.relation, LOCK);
        let [before, after] =
            [change.before, change.after].map(|tuple| Some(Tuple::from_heap(relation, &*tuple?)));
        let result = body(before, after);
        pg_sys::table_close(relation, pg_sys::NoLock as _);
        result
    }
}
