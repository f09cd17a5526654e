//! Inserts in a branch.

use super::{Writer, old_row, shadow, writing};
use crate::branch::log::recorder;
use crate::branch::overlay::steering;
use crate::branch::overlay::table::LastWrite;
use crate::branch::overlay::tid::Address;
use crate::branch::storage::Tag;
use crate::pg::tuple::Tid;
use crate::pg::value::Value;
use pgrx::pg_sys::{self, BulkInsertState, CommandId, Relation, TupleTableSlot};
use std::ffi::c_int;
use std::ptr::null_mut;

/// `SpecTokenOffsetNumber`: the block beside it is a token.
const SPECULATIVE_OFFSET: u16 = 0xfffe;

pub unsafe extern "C-unwind" fn one(
    relation: Relation,
    slot: *mut TupleTableSlot,
    command: CommandId,
    _: c_int,
    _: BulkInsertState,
) {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe { writing(relation, None, |writer| writer.insert(slot, command, None)) }
}

pub unsafe extern "C-unwind" fn many(
    relation: Relation,
    slots: *mut *mut TupleTableSlot,
    count: c_int,
    command: CommandId,
    _: c_int,
    _: BulkInsertState,
) {
    // SAFETY: Postgres passes this many slots.
    (0..count as usize)
        .for_each(|at| unsafe { one(relation, *slots.add(at), command, 0, null_mut()) });
}

pub unsafe extern "C-unwind" fn speculatively(
    relation: Relation,
    slot: *mut TupleTableSlot,
    command: CommandId,
    _: c_int,
    _: BulkInsertState,
    token: u32,
) {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe { writing(relation, None, |writer| writer.insert(slot, command, Some(token))) }
}

pub unsafe extern "C-unwind" fn complete_speculation(
    relation: Relation,
    _: *mut TupleTableSlot,
    _: u32,
    succeeded: bool,
) {
    // SAFETY: Postgres calls this for the row that it has just inserted.
    unsafe {
        writing(relation, None, |writer| {
            let last = writer
                .table
                .last_write
                .take()
                .filter(|last| last.speculative)
                .expect("a speculative insert");
            if succeeded {
                pg_sys::heap_finish_speculative(writer.twin, &mut last.tid.into());
                let new = old_row(writer.table, &writer.storage, Address::Twin(last.tid));
                writer.inserted(new.tag.expect("a row of the twin"), &new.row, last);
            } else {
                pg_sys::heap_abort_speculative(writer.twin, &mut last.tid.into());
            }
        })
    }
}

impl Writer {
    unsafe fn insert(&self, slot: *mut TupleTableSlot, command: CommandId, token: Option<u32>) {
        let has_key = self.storage.has_key();
        // SAFETY: the caller passes a slot of the table, and the tuple has the twin's row type.
        unsafe {
            let new =
                self.new_row(slot, if has_key { 0 } else { steering::number_for_new_row() }, None);
            if let Some(token) = token {
                (*(*new.tuple).t_data).t_ctid =
                    Tid { block: token, offset: SPECULATIVE_OFFSET }.into();
            }
            let options = token.map_or(0, |_| pg_sys::HEAP_INSERT_SPECULATIVE as c_int);
            pg_sys::heap_insert(self.twin, new.tuple, command, options, null_mut());
            let last = LastWrite {
                tid: (*new.tuple).t_self.into(),
                is_update: false,
                speculative: token.is_some(),
                heap_only: false,
                key_is_free: !has_key,
                is_created: new.tag.is_created,
            };
            self.stored(slot, &new, last);
            if token.is_none() {
                self.inserted(new.tag, &new.row, last);
            }
        }
    }

    fn inserted(&self, tag: Tag, row: &[Value], last: LastWrite) {
        recorder::wrote(&self.storage, None, Some((tag, row)));
        if last.key_is_free {
            shadow::new_key(self.table, &self.storage, tag.is_created, row);
        }
    }
}
