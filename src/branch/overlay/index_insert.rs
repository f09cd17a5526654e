//! Index entries for a branch's rows, and their uniqueness against main's rows and each other.

use super::guard;
use super::table::{self, Index, LastWrite, Table};
use super::tid::{self, Address};
use super::write::shadow;
use crate::branch::storage::{self, Storage, Store};
use crate::pg::memory::Scratch;
use crate::pg::tuple::{Dirty, OwnedSlot, Row, Tid};
use crate::pg::value::{ToSql, Value, split};
use crate::pg::{Code, Datum, Error, boundary, catalog, compat, heap, text};
use pgrx::pg_sys::IndexUniqueCheck::{
    self, UNIQUE_CHECK_EXISTING, UNIQUE_CHECK_NO, UNIQUE_CHECK_PARTIAL,
};
use pgrx::pg_sys::{self, IndexAmRoutine, Relation, ScanDirection};
use std::ptr::null_mut;

pub fn wrap(original: IndexAmRoutine) -> IndexAmRoutine {
    IndexAmRoutine { aminsert: Some(insert), ..original }
}

unsafe extern "C-unwind" fn insert(
    relation: Relation,
    datums: *mut Datum,
    nulls: *mut bool,
    pointer: pg_sys::ItemPointer,
    table: Relation,
    check: IndexUniqueCheck::Type,
    _: bool,
    info: *mut pg_sys::IndexInfo,
) -> bool {
    // SAFETY: Postgres passes a value for each of the patched index's columns.
    boundary(|| unsafe {
        let Address::Twin(tid) = Address::from(*pointer) else {
            guard::raise("a row was written to main")
        };
        let table = table::of(table);
        let index = table.index((*relation).rd_id);
        let values: Row = (0..index.rel.definition().indnatts as usize)
            .map(|place| (!*nulls.add(place)).then(|| *datums.add(place)))
            .collect();
        let entry = Entry { table, storage: table.attached(), index, values, tid };
        // WITHOUT OVERLAPS passes a unique check to GiST, which leaves it to the executor.
        let is_unique = Scratch::new()
            .keep(|| entry.add(if index.is_btree { check } else { UNIQUE_CHECK_NO }, info));
        if !is_unique && check != UNIQUE_CHECK_PARTIAL {
            entry.raise_duplicate(datums, nulls);
        }
        is_unique
    })
}

struct Entry {
    table: &'static Table,
    storage: &'static Storage,
    index: &'static Index,
    values: Row,
    tid: Tid,
}

impl Entry {
    /// The twin's index takes the entry before any error: under SERIALIZABLE that may be a 40001 instead, as on main.
    unsafe fn add(&self, check: IndexUniqueCheck::Type, info: *mut pg_sys::IndexInfo) -> bool {
        let last = self
            .table
            .last_write
            .get()
            .filter(|last| last.tid == self.tid && check != UNIQUE_CHECK_EXISTING);
        let unchanged = last.is_some_and(|last| last.is_update) && self.index.unchanged.get();
        // A deferred check that was pending for the old version is now owed for this one.
        let checks =
            check != UNIQUE_CHECK_NO && !(unchanged && self.index.rel.definition().indimmediate);
        let waits = check != UNIQUE_CHECK_PARTIAL;
        let is_key = self.storage.layout.key_index == Some(self.index.rel.oid());
        let is_new_to_main = is_key && last.is_some_and(|last| last.is_created);
        let has_rival = || self.has_rival(waits, is_new_to_main);
        let mut is_unique = !checks || !has_rival();
        let twin =
            self.index.twin(self.storage).filter(|_| !self.index.is_spare()).filter(|_| {
                check != UNIQUE_CHECK_EXISTING && !last.is_some_and(|last| last.heap_only)
            });
        if let Some(twin) = twin {
            let prefix = self.index.is_btree.then(|| self.table.content.to_sql());
            let (mut datums, mut nulls) = split(prefix.iter().chain(&self.values).copied());
            let (heap, check) = (
                *self.storage.heap(Store::Twin).table,
                if checks { UNIQUE_CHECK_PARTIAL } else { UNIQUE_CHECK_NO },
            );
            // SAFETY: the twin's index has these columns. The executor's `info` has never served the real index.
            let seems_unique = unsafe {
                twin.insert(heap, (datums.as_mut_ptr(), nulls.as_mut_ptr()), self.tid, check, info)
            };
            // A rival may have come in since the scan; or it is only an anchor.
            is_unique = is_unique && (!checks || seems_unique || !has_rival());
        }
        if is_unique && !unchanged && is_key {
            self.claim_key(last);
        }
        is_unique
    }

    fn claim_key(&self, last: Option<LastWrite>) {
        if let Some(last) = last.filter(|last| last.speculative) {
            return self.table.last_write.set(Some(LastWrite { key_is_free: true, ..last }));
        }
        let mut row = vec![None; self.storage.layout.width + 1];
        self.storage
            .layout
            .key
            .iter()
            .zip(&self.values)
            .for_each(|(&position, &value)| row[position] = value);
        // COPY makes the entries for many rows after it has written them all.
        let is_created = last.map_or_else(
            || {
                let slot = self.storage.slot(Store::Twin);
                storage::is_created(self.storage.fetch(Store::Twin, self.tid, &slot))
            },
            |last| last.is_created,
        );
        shadow::new_key(self.table, self.storage, is_created, &row);
    }

    fn may_have_rival(&self, values: &[Value], is_new_to_main: bool) -> bool {
        let prefix =
            || -> Row { [self.table.content.to_sql()].iter().chain(values).copied().collect() };
        self.index.twin(self.storage).is_none_or(|twin| heap::may_have(**twin, &prefix()))
            || !is_new_to_main && heap::may_have(*self.index.rel, values)
    }

    /// Scans the merged index for another row with these values that is live, or may come to be.
    fn has_rival(&self, waits: bool, is_new_to_main: bool) -> bool {
        let (index, own) = (*self.index.rel, Tid::from(tid::in_twin(self.tid)));
        let values: &[Value] = &self.values[..index.definition().indnkeyatts as usize];
        if values.contains(&None) && !index.definition().indnullsnotdistinct {
            return false;
        }
        if !self.may_have_rival(values, is_new_to_main) {
            return false;
        }
        let mut keys: Vec<_> = (0..values.len())
            .map(|place| heap::scan_key(index, place, pg_sys::BTEqualStrategyNumber))
            .collect();
        keys.iter_mut().zip(values).for_each(|(key, &value)| heap::set_argument(key, value));
        let slot = OwnedSlot::new(*self.table.rel);
        // SAFETY: the snapshot outlives the scan, and no buffer is locked during a wait.
        unsafe {
            loop {
                let snapshot = Dirty::new();
                let dirty = snapshot.view().raw();
                let scan = compat::begin_index_scan(
                    self.table.rel.raw(),
                    index.raw(),
                    dirty,
                    keys.len(),
                    0,
                );
                pg_sys::index_rescan(scan, keys.as_mut_ptr(), keys.len() as _, null_mut(), 0);
                let entries = std::iter::from_fn(|| {
                    pg_sys::index_getnext_tid(scan, ScanDirection::ForwardScanDirection)
                        .as_ref()
                        .map(|&tid| Tid::from(tid))
                });
                let found = entries
                    .filter(|&tid| tid != own)
                    .any(|_| pg_sys::index_fetch_heap(scan, slot.raw()) && slot.tid() != own);
                pg_sys::index_endscan(scan);
                let mut rival = slot.tid().into();
                pg_sys::ExecClearTuple(slot.raw());
                let writer = snapshot.inserter().unwrap_or((*dirty).xmax);
                if !found || !waits || writer == pg_sys::InvalidTransactionId {
                    return found;
                }
                match (*dirty).speculativeToken {
                    0 => pg_sys::XactLockTableWait(
                        writer,
                        self.table.rel.raw(),
                        &mut rival,
                        pg_sys::XLTW_Oper::XLTW_InsertIndex,
                    ),
                    token => pg_sys::SpeculativeInsertionWait(writer, token),
                }
            }
        }
    }

    unsafe fn raise_duplicate(&self, datums: *mut Datum, nulls: *mut bool) -> ! {
        let (table, name) = (*self.table.rel, self.index.rel.name());
        let error = Error::new(
            Code::UNIQUE_VIOLATION,
            format!("duplicate key value violates unique constraint \"{name}\""),
        );
        let error = error.constraint(catalog::schema_name(table.schema()), table.name(), name);
        // SAFETY: the caller passes the index's values. The result is null where the user may not see them.
        match unsafe {
            pg_sys::BuildIndexValueDescription(self.index.rel.raw(), datums, nulls)
                .as_ref()
                .map(|key| text::from_server(key))
        } {
            Some(key) => error.detail(format!("Key {key} already exists.")).raise(),
            None => error.raise(),
        }
    }
}
