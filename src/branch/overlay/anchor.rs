//! Anchors: the rows of the twin that stand in for main's when those are locked, updated or deleted.

use super::table::Table;
use super::tid::Address;
use super::write::old_row;
use crate::branch::storage::{self, ANCHOR, Storage, Store, Tag};
use crate::pg::column::Column;
use crate::pg::faults;
use crate::pg::shared::LightLocks;
use crate::pg::tuple::{self, Tid, View};
use crate::pg::value::Value;
use pgrx::pg_sys;
use std::ffi::c_int;
use std::hash::BuildHasher;
use std::ptr::null_mut;

/// A key must have one anchor, or two transactions could each lock their own.
static MAKING: LightLocks = LightLocks::new(c"ramal anchor");

pub fn reserve() {
    MAKING.reserve();
}

/// An error can leave an anchor without its index entry, which a REINDEX then gives it. So one that is in use wins.
fn find_anchor(table: &Table, storage: &Storage, row: &[Value]) -> Option<Tid> {
    let (prefix, mut unused) = (storage.prefix(table.content, row), None);
    let used = storage.heap(Store::Twin).find_map(View::any_version(), &prefix, |stored| {
        let anchor = storage::is_anchor(stored).then(|| stored.tid())?;
        unused.get_or_insert(anchor);
        stored.was_locked_or_replaced().then_some(anchor)
    });
    used.or(unused)
}

pub fn existing(table: &Table, storage: &Storage, on_main: Tid) -> Option<Tid> {
    storage.has_key().then(|| {
        find_anchor(table, storage, &old_row(table, storage, Address::Main(on_main)).row)
    })?
}

/// It is frozen, so it stays when its maker rolls back: others may be waiting on it by then.
pub fn provide(table: &Table, storage: &Storage, row: &[Value]) -> Tid {
    let key = (table.content, table.rel.oid(), storage.hash_key(row));
    MAKING.holding(rustc_hash::FxBuildHasher.hash_one(key), || {
        find_anchor(table, storage, row).unwrap_or_else(|| add_anchor(table, storage, row))
    })
}

fn add_anchor(table: &Table, storage: &Storage, row: &[Value]) -> Tid {
    let twin = storage.heap(Store::Twin);
    let stored = storage.pack(Store::Twin, Tag::new(table.content, ANCHOR), &storage.only_key(row));
    let (tuple, options) = (tuple::form(*twin.table, &stored), pg_sys::HEAP_INSERT_FROZEN as c_int);
    // No rollback removes it, and every later build of the index would fail on it.
    if !storage.key_columns().all(Column::is_by_value) {
        twin.refuse_if_too_long(&stored);
    }
    // SAFETY: the tuple has the twin's row type.
    let tid = unsafe {
        pg_sys::heap_insert(twin.table.raw(), tuple, 0, options, null_mut());
        (*tuple).t_self.into()
    };
    faults::point("anchor_before_index");
    twin.add_to_index(&stored, tid);
    tid
}
