//! The two triggers that `patch` puts around a table's own.
//!
//! In a branch they show the log each row before any trigger has changed it. In a replay the last one makes an
//! inserted row keep the key that it had in the branch.

use super::patch::FIRST_TRIGGER;
use super::table::{self, Table};
use super::{side, steering, write};
use crate::branch::log::{Op, recorder};
use crate::branch::session::Side;
use crate::branch::touched::Touch;
use crate::pg::Oid;
use crate::pg::function::Call;
use crate::pg::tuple::{self, Slot};
use crate::pg::value::Value;
use pgrx::pg_sys::{self, TriggerData};
use std::ffi::CStr;

pub fn capture(call: &Call) -> Value {
    // SAFETY: the context is checked to be a trigger's, whose slots and tuples match its event.
    unsafe {
        assert!(pgrx::called_as_trigger(call.raw()), "a call as a trigger");
        let data = &*(*call.raw()).context.cast::<TriggerData>();
        let (op, mut tuple) = match data.tg_event & pg_sys::TRIGGER_EVENT_OPMASK {
            pg_sys::TRIGGER_EVENT_INSERT => (Op::Insert, data.tg_trigtuple),
            pg_sys::TRIGGER_EVENT_UPDATE => (Op::Update, data.tg_newtuple),
            _ => (Op::Delete, data.tg_trigtuple),
        };
        if let Some(table) = table::find((*data.tg_relation).rd_id)
            .filter(|_| (*data.tg_trigger).tgoid == Oid::INVALID)
        {
            let is_first = CStr::from_ptr((*data.tg_trigger).tgname) == FIRST_TRIGGER;
            match (side::active(), is_first) {
                (Side::Branch(_), true) => show_to_log(table, op, data),
                (Side::Branch(_), false) => recorder::after_triggers(op),
                _ => {}
            }
            if op == Op::Insert && !is_first {
                tuple = steered(table, Slot::from_raw(data.tg_trigslot), tuple);
            }
        }
        Some(tuple.into())
    }
}

unsafe fn show_to_log(table: &Table, op: Op, data: &TriggerData) {
    let storage = table.storage_for(Some(Touch::Written));
    // SAFETY: the caller passes the data of a row trigger of this table.
    let (first, second) =
        unsafe { (Slot::from_raw(data.tg_trigslot), Slot::from_raw(data.tg_newslot)) };
    if op == Op::Insert {
        return recorder::before_triggers(&storage, op, None, Some(&storage.row_of(first, 0)));
    }
    let fetched = (!table.rel.is_view()).then(|| {
        write::old_row(table, &storage, pg_sys::ItemPointerData::from(first.tid()).into())
    });
    fetched.iter().for_each(|old| write::refuse_without_key(&storage, old));
    let (old, is_mains) = fetched.as_ref().map_or_else(
        || (storage.row_of(first, 0), false),
        |old| (old.row.clone(), old.tag.is_none()),
    );
    let input = (op == Op::Update).then(|| storage.row_of(second, storage.number(&old)));
    recorder::before_triggers(&storage, op, Some((&old, is_mains)), input.as_deref());
}

/// Null drops the row.
fn steered(table: &Table, slot: Slot, tuple: pg_sys::HeapTuple) -> pg_sys::HeapTuple {
    match steering::current(1) {
        Some(steering) if steering.suppress => std::ptr::null_mut(),
        Some(steering) if !steering.key.is_empty() => {
            let mut row = slot.row();
            for column in table.storage().columns() {
                steering
                    .key
                    .iter()
                    .filter(|(name, _)| *name == column.name)
                    .for_each(|&(_, value)| row[column.position] = value);
            }
            tuple::form(*table.rel, &row)
        }
        _ => tuple,
    }
}
