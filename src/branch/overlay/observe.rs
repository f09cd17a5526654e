//! A merge's real writes, passed on to heap and recorded as what landed.

use super::patch::heap;
use super::table::{self, Table};
use super::tid::Address;
use super::{steering, write};
use crate::branch::landed;
use crate::branch::touched::Touch;
use crate::pg::compat::UpdateIndexes;
use crate::pg::memory::Scratch;
use crate::pg::tuple::{Slot, Tid};
use crate::pg::{backend, boundary};
use pgrx::pg_sys::{
    self, BulkInsertState, CommandId, ItemPointer, LockTupleMode, Relation, Snapshot,
    TM_FailureData, TM_Result, TupleTableSlot,
};
use std::ffi::c_int;

pub fn wrap(heap: pg_sys::TableAmRoutine) -> pg_sys::TableAmRoutine {
    pg_sys::TableAmRoutine {
        tuple_insert: Some(insert),
        multi_insert: Some(insert_many),
        tuple_complete_speculative: Some(complete_speculation),
        tuple_update: Some(update),
        tuple_delete: Some(delete),
        ..heap
    }
}

unsafe fn record(relation: Relation, old: Option<Tid>, new: Option<*mut TupleTableSlot>) {
    // SAFETY: the caller is a wrapper that has just had heap write this row.
    boundary(|| unsafe {
        Scratch::new()
            .keep(|| record_in(table::of(relation), old, new.map(|slot| Slot::from_raw(slot))))
    });
}

fn record_in(table: &Table, old: Option<Tid>, new: Option<Slot>) {
    let storage = table.storage_for(Some(Touch::Written));
    let number = match old {
        _ if storage.has_key() => 0,
        Some(tid) => steering::number_at(table, tid).unwrap_or_else(backend::random),
        None => steering::number_for_new_row(),
    };
    if !storage.has_key() {
        steering::note_address(table, number, new.map(Slot::tid));
    }
    let mut old = old.map(|tid| write::old_row(table, &storage, Address::Main(tid)));
    old.iter_mut().for_each(|old| old.row[storage.layout.width] = Some(number.into()));
    let new = new.map(|slot| storage.row_of(slot, number));
    landed::record(
        &storage,
        table.content,
        old.as_ref().map(|old| &old.row[..]),
        new.as_deref(),
        steering::is_direct(),
    );
}

unsafe extern "C-unwind" fn insert(
    relation: Relation,
    slot: *mut TupleTableSlot,
    command: CommandId,
    options: c_int,
    bulk: BulkInsertState,
) {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        heap!(tuple_insert)(relation, slot, command, options, bulk);
        record(relation, None, Some(slot));
    }
}

unsafe extern "C-unwind" fn insert_many(
    relation: Relation,
    slots: *mut *mut TupleTableSlot,
    count: c_int,
    command: CommandId,
    options: c_int,
    bulk: BulkInsertState,
) {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        heap!(multi_insert)(relation, slots, count, command, options, bulk);
        (0..count as usize).for_each(|at| record(relation, None, Some(*slots.add(at))));
    }
}

unsafe extern "C-unwind" fn complete_speculation(
    relation: Relation,
    slot: *mut TupleTableSlot,
    token: u32,
    succeeded: bool,
) {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        heap!(tuple_complete_speculative)(relation, slot, token, succeeded);
        if succeeded {
            record(relation, None, Some(slot));
        }
    }
}

unsafe extern "C-unwind" fn update(
    relation: Relation,
    pointer: ItemPointer,
    slot: *mut TupleTableSlot,
    command: CommandId,
    snapshot: Snapshot,
    crosscheck: Snapshot,
    wait: bool,
    failure: *mut TM_FailureData,
    mode: *mut LockTupleMode::Type,
    update_indexes: *mut UpdateIndexes,
) -> TM_Result::Type {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        let old = (*pointer).into();
        let outcome = heap!(tuple_update)(
            relation,
            pointer,
            slot,
            command,
            snapshot,
            crosscheck,
            wait,
            failure,
            mode,
            update_indexes,
        );
        if outcome == TM_Result::TM_Ok {
            record(relation, Some(old), Some(slot));
        }
        outcome
    }
}

unsafe extern "C-unwind" fn delete(
    relation: Relation,
    pointer: ItemPointer,
    command: CommandId,
    snapshot: Snapshot,
    crosscheck: Snapshot,
    wait: bool,
    failure: *mut TM_FailureData,
    moving: bool,
) -> TM_Result::Type {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        let old = (*pointer).into();
        let outcome = heap!(tuple_delete)(
            relation, pointer, command, snapshot, crosscheck, wait, failure, moving,
        );
        if outcome == TM_Result::TM_Ok {
            record(relation, Some(old), None);
        }
        outcome
    }
}
