//! Anchors: the rows of the twin that stand in for main's when those are locked, updated or deleted.

use super::table::Table;
use super::tid::Address;
use super::write::old_row;
use crate::branch::claim;
use crate::branch::storage::{self, ANCHOR, Storage, Store, Tag};
use crate::pg::lock::{Advisory, Mode, Until};
use crate::pg::tuple::{self, Tid, View};
use crate::pg::value::Value;
use pgrx::pg_sys;
use std::ffi::c_int;
use std::ptr::null_mut;

fn find_anchor(table: &Table, storage: &Storage, row: &[Value]) -> Option<Tid> {
    storage.heap(Store::Twin).find_map(
        View::any_version(),
        &storage.prefix(table.content, row),
        |stored| storage::is_anchor(stored).then(|| stored.tid()),
    )
}

pub fn existing(table: &Table, storage: &Storage, on_main: Tid) -> Option<Tid> {
    storage.has_key().then(|| {
        find_anchor(table, storage, &old_row(table, storage, Address::Main(on_main)).row)
    })?
}

/// It is frozen, so it stays when its maker rolls back: others may be waiting on it by then.
pub fn provide(table: &Table, storage: &Storage, row: &[Value]) -> Tid {
    let hash = storage.hash_key(row);
    let making = Advisory::new(
        claim::ANCHOR_LOCK,
        (table.content.0 << 32 ^ i64::from(table.rel.oid().to_u32()) << 32) | i64::from(hash),
    );
    making.wait_for(Mode::Exclusive, Until::TransactionEnds);
    let anchor = find_anchor(table, storage, row).unwrap_or_else(|| {
        let (twin, stored) = (
            storage.heap(Store::Twin),
            storage.pack(Store::Twin, Tag::new(table.content, ANCHOR), &storage.only_key(row)),
        );
        let tuple = tuple::form(*twin.table, &stored);
        // SAFETY: the tuple has the twin's row type.
        let tid = unsafe {
            pg_sys::heap_insert(
                twin.table.raw(),
                tuple,
                0,
                pg_sys::HEAP_INSERT_FROZEN as c_int,
                null_mut(),
            );
            (*tuple).t_self.into()
        };
        twin.add_to_index(&stored, tid);
        tid
    });
    making.release(Mode::Exclusive, Until::TransactionEnds);
    anchor
}
