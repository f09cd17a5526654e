//! Collecting the rows that a query returned, to fingerprint them once it pauses.
//!
//! Nothing can be written while a parallel plan runs, and a row that the query's snapshot saw stays where it is.

use super::tid::Address;
use super::{nodes, side, tracking};
use crate::branch::fingerprint;
use crate::branch::log::transaction;
use crate::branch::scope::{self, Scope};
use crate::branch::session::Side;
use crate::branch::storage::Storage;
use crate::branch::{publication, settings};
use crate::pg::backend::{self, Event, Local, Subtransaction, empty_map};
use crate::pg::memory::Scratch;
use crate::pg::policy::Policies;
use crate::pg::relation::Rel;
use crate::pg::tuple::{OwnedSlot, Slot, Tid, View};
use crate::pg::{Oid, check_for_interrupts, heap, list};
use pgrx::pg_sys::{self, PlanState};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

/// With the subtransaction whose query saw each row.
static SEEN: Local<RefCell<FxHashMap<(Oid, Tid), Subtransaction>>> = Local::new(empty_map());

/// Watches a plan for the columns that `tracking` added.
///
/// # Safety
/// The node is null, or initialized and has not run.
pub unsafe fn watch(node: *mut PlanState) {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(plan) = node.as_ref().and_then(|node| node.plan.as_ref()) else { return };
        let marked = list::pointers::<pg_sys::TargetEntry>(plan.targetlist)
            .enumerate()
            .filter(|&(_, column)| tracking::marks_a_row(&*column));
        let positions: Vec<usize> = marked.map(|(position, _)| position).collect();
        if !positions.is_empty() {
            nodes::watch(node).read_rows = positions;
        }
    }
}

/// # Safety
/// The slot has a `tableoid` at `position` and a `ctid` after it.
pub unsafe fn note(slot: Slot, position: usize) {
    let (Some(address), Some(relation)) =
        (slot.get(position + 1), slot.read::<Option<Oid>>(position))
    else {
        return;
    };
    // SAFETY: the caller's promise.
    note_address(relation, unsafe { *address.cast_mut_ptr::<pg_sys::ItemPointerData>() }.into());
}

fn note_address(relation: Oid, address: Address) {
    if let Address::Main(tid) = address {
        SEEN.borrow_mut().entry((relation, tid)).or_insert_with(backend::subtransaction);
        if SEEN.borrow().len() > 10_000 {
            flush();
        }
    }
}

/// For a `COPY table TO`, which has no plan to watch, unless policies make it a query.
pub fn note_all(table: Rel, view: View) {
    if scope::of(table.oid()) == Scope::Table && !Policies::apply_to(table) {
        heap::for_each_row(table, view, |row| {
            note_address(table.oid(), pg_sys::ItemPointerData::from(row.tid()).into())
        });
        flush();
    }
}

#[inline]
pub fn flush() {
    if !SEEN.borrow().is_empty() {
        record_seen();
    }
}

fn record_seen() {
    let Side::Branch(branch) = side::active() else { return drop(SEEN.take()) };
    if backend::in_parallel_mode() {
        if SEEN.borrow().len() > 2 * settings::MAX_TRACKED_READS.get() as usize {
            transaction::refuse_more_reads();
        }
        return;
    }
    let mut seen: Vec<(u32, Tid)> =
        SEEN.borrow_mut().drain().map(|((relation, tid), _)| (relation.to_u32(), tid)).collect();
    seen.sort_unstable();
    let scratch = Scratch::new();
    for rows in
        seen.chunk_by(|a, b| a.0 == b.0).filter(|rows| scope::of(rows[0].0.into()) == Scope::Table)
    {
        let relation = rows[0].0.into();
        if Storage::key_positions(relation).is_none() {
            continue;
        }
        publication::refuse_if_published();
        let storage = Storage::provide(relation);
        let slot = OwnedSlot::new(*storage.table);
        for &(_, tid) in rows {
            check_for_interrupts();
            scratch.fresh(|| {
                heap::fetch(*storage.table, tid, &slot)
                    .map(|row| fingerprint::record_read(&storage, &branch, &storage.row_of(row, 0)))
            });
        }
    }
}

pub fn on_transaction_event(event: Event) {
    let first = match event {
        Event::Aborted | Event::Committed => {
            SEEN.take();
            return fingerprint::reset(matches!(event, Event::Committed));
        }
        Event::Committing => return,
        Event::SubtransactionAborted(first) => first,
    };
    SEEN.borrow_mut().retain(|_, subtransaction| *subtransaction < first);
    fingerprint::abort_from(first);
}
