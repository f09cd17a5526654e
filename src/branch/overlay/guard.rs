//! The last line of defence: no transaction commits a real write that it made while in a branch.
//!
//! It goes by the counters of the statistics system, which heap keeps for every table, patched or not.

use crate::branch::scope::{self, Scope};
use crate::pg::{Code, Error, Oid, backend, catalog, compat};
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary};
use rustc_hash::FxHashMap;
use std::ffi::c_int;

/// `PgStat_SubXactStatus`, whose layout is the same from 15 to 18.
#[repr(C)]
struct Level {
    _nesting: c_int,
    outer: *mut Level,
    _pending_drops: [usize; 3],
    first: *mut pg_sys::PgStat_TableXactStatus,
}

unsafe extern "C-unwind" {
    fn pgstat_get_xact_stack_level(nesting: c_int) -> *mut Level;
}

const LARGE_OBJECTS: [u32; 2] = [2613, 2995];

pub struct Guard {
    /// What the transaction had written on main before it entered the branch.
    before: FxHashMap<Oid, i64>,
    was_counting: bool,
}

impl Guard {
    pub fn new() -> Self {
        // SAFETY: sets the variable of `track_counts`, which has no hooks, until the guard is dropped.
        let was_counting = unsafe { (&raw mut pg_sys::pgstat_track_counts).replace(true) };
        Self { before: writes(), was_counting }
    }

    /// A `SET track_counts` in the branch must not blind the guard.
    pub fn keep_counting(&self) {
        // SAFETY: as in `new`.
        unsafe { pg_sys::pgstat_track_counts = true };
    }

    /// A rollback to a savepoint can take back writes that were made before the branch was entered.
    pub fn recount(&mut self) {
        let now = writes();
        self.before
            .iter_mut()
            .for_each(|(table, count)| *count = now.get(table).copied().unwrap_or(0).min(*count));
    }

    /// The tables that have had real writes since the branch was entered.
    pub fn written(&self) -> Vec<Oid> {
        let written = writes()
            .into_iter()
            .filter(|(table, count)| count > self.before.get(table).unwrap_or(&0));
        written.map(|(table, _)| table).collect()
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // SAFETY: as in `new`.
        unsafe { pg_sys::pgstat_track_counts = self.was_counting };
    }
}

pub fn refuse_if_mains(table: Oid) {
    if LARGE_OBJECTS.contains(&table.to_u32()) || scope::of(table) == Scope::Table {
        raise(&format!("the transaction wrote to main's table {}", catalog::display_name(table)));
    }
}

pub fn raise(problem: &str) -> ! {
    Error::new(Code::INTERNAL, format!("branch_breached: {problem}"))
        .hint("The transaction is aborted and main is unchanged. If no other extension writes tables directly, this is a bug in ramal: please report it.")
        .raise()
}

fn writes() -> FxHashMap<Oid, i64> {
    let mut counts = FxHashMap::default();
    // Heap gives a transaction its id before it writes.
    if !backend::has_transaction_id() || backend::is_parallel_worker() {
        return counts;
    }
    // SAFETY: walks the lists of the current transaction's levels, which nothing changes meanwhile.
    unsafe {
        let nesting = pg_sys::GetCurrentTransactionNestLevel();
        let mut level = pg_guard_ffi_boundary(|| pgstat_get_xact_stack_level(nesting));
        while let Some(Level { outer, first, .. }) = level.as_ref() {
            let mut table = *first;
            while let Some(counted) = table.as_ref() {
                *counts.entry(compat::counted_table(&*counted.parent)).or_default() +=
                    counted.tuples_inserted + counted.tuples_updated + counted.tuples_deleted;
                table = counted.next;
            }
            level = *outer;
        }
    }
    counts
}
