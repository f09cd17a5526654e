//! Deferred constraints and triggers.

use super::backend::Local;
use super::{list, spi, text};
use pgrx::pg_sys;
use std::cell::Cell;

static WAS_SET: Local<Cell<bool>> = Local::cell(false);

static WAS_SET_IN_TRANSACTION: Local<Cell<bool>> = Local::cell(false);

/// Whether the transaction may have modes other than the declared ones.
pub fn have_been_set() -> bool {
    WAS_SET_IN_TRANSACTION.get()
}

pub fn note_end_of_transaction() {
    WAS_SET_IN_TRANSACTION.set(false);
}

/// To be called for each SET CONSTRAINTS statement.
pub fn note_set() {
    WAS_SET_IN_TRANSACTION.set(true);
    WAS_SET.set(true);
}

pub fn any_pending() -> bool {
    let tables = spi::catalog("SELECT DISTINCT tgrelid FROM pg_trigger WHERE tgdeferrable")
        .rows(|row| row.get(0));
    // SAFETY: reads the transaction's queue.
    tables.into_iter().any(|table| unsafe { pg_sys::AfterTriggerPendingOnRel(table) })
}

/// As a commit would. Not within a subtransaction, a trigger or a writing statement.
pub fn run_deferred() {
    // SAFETY: the caller has seen to that.
    unsafe { pg_sys::AfterTriggerFireDeferred() }
}

/// `SET CONSTRAINTS`, with schemas, empty for none, and names in turn; none means ALL.
pub fn set(names: &[String], deferred: bool) {
    let name = |pair: &[String]| {
        let schema =
            if pair[0].is_empty() { std::ptr::null_mut() } else { text::to_server(&pair[0]) };
        // SAFETY: the schema is null or a C string, like the name.
        unsafe { pg_sys::makeRangeVar(schema, text::to_server(&pair[1]), -1) }
    };
    let mut statement = pg_sys::ConstraintsSetStmt {
        type_: pg_sys::NodeTag::T_ConstraintsSetStmt,
        constraints: list::of(names.chunks(2).map(name)),
        deferred,
    };
    // SAFETY: the statement is complete.
    unsafe { pg_sys::AfterTriggerSetState(&mut statement) }
}

/// Ends a stretch of work as a commit would: runs what it deferred, and takes back its SET CONSTRAINTS.
///
/// Only directly within a subtransaction that began with nothing pending. Postgres keeps both the queue's end and
/// the modes as they were at that point, to restore them on a rollback, and here it is asked to.
pub fn end_stretch() {
    // A trigger that defers the constraints again could leave checks behind, which must not be cut off.
    while {
        WAS_SET.set(false);
        set(&[], false);
        WAS_SET.get()
    } {
        super::check_for_interrupts();
    }
    // SAFETY: every event that is cut off has run, and the level is set up again at once.
    unsafe {
        pg_sys::AfterTriggerEndSubXact(false);
        pg_sys::AfterTriggerBeginSubXact();
    }
}
