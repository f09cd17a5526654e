//! Reading and writing a heap through one of its btrees, with no SQL, privileges or triggers.

mod key_scan;
mod keys;
mod probe;
mod scan;
mod whole_scan;

pub use key_scan::KeyScan;
pub use keys::{compare_keys, scan_key, set_argument};
pub use probe::may_have;
pub use scan::Scan;
pub use whole_scan::WholeScan;

use super::relation::{Lock, Open, Rel};
use super::tuple::{self, OwnedSlot, Slot, Tid, View};
use super::value::Value;
use super::{Code, Datum, Error, Oid, compat, memory};
use arrayvec::ArrayString;
use pgrx::pg_sys::{self, IndexUniqueCheck, ScanDirection};
use std::cell::OnceCell;
use std::ptr::null_mut;

/// An index that ramal maintains by hand. It is found by name, as REINDEX CONCURRENTLY changes its OID.
pub struct Index {
    valid: Open,
    /// A concurrent reindex can rename `valid` while it is open.
    name: ArrayString<NAME_BYTES>,
    /// The other versions that a concurrent reindex has at the moment, which need each new entry too.
    copies: OnceCell<Vec<Open>>,
}

impl Index {
    /// No lock on the table would do: ALTER INDEX takes none, and neither does a standby's replay of REINDEX.
    pub fn open(table: Rel, name: &str) -> Option<Self> {
        let mut indexes = table.index_oids().into_iter().filter_map(Open::pin);
        let valid = indexes.find(|index| index.raw_name() == name.as_bytes())?;
        valid.lock(Lock::Read);
        Some(Self { valid, name: ArrayString::from(name).ok()?, copies: OnceCell::new() })
    }

    /// The caller has the table locked for writing. False if a unique check found a possible duplicate.
    ///
    /// # Safety
    /// As for `index_insert`.
    pub unsafe fn insert(
        &self,
        table: Rel,
        (values, nulls): (*mut Datum, *mut bool),
        tid: Tid,
        check: IndexUniqueCheck::Type,
        info: *mut pg_sys::IndexInfo,
    ) -> bool {
        let is_copy = |index: &Open| {
            index.definition().indisready && index.raw_name().starts_with(self.name.as_bytes())
        };
        let copies = || {
            let others = table.index_oids().into_iter().filter(|&oid| oid != self.valid.oid());
            others.filter_map(Open::pin).filter(is_copy).collect()
        };
        // SAFETY: the caller's promise; a copy has the same columns.
        unsafe {
            for copy in self.copies.get_or_init(copies) {
                let (unchecked, info) =
                    (IndexUniqueCheck::UNIQUE_CHECK_NO, pg_sys::BuildIndexInfo(copy.raw()));
                pg_sys::index_insert(
                    copy.raw(),
                    values,
                    nulls,
                    &mut tid.into(),
                    table.raw(),
                    unchecked,
                    false,
                    info,
                );
            }
            pg_sys::index_insert(
                self.valid.raw(),
                values,
                nulls,
                &mut tid.into(),
                table.raw(),
                check,
                false,
                info,
            )
        }
    }
}

impl std::ops::Deref for Index {
    type Target = Rel;
    fn deref(&self) -> &Rel {
        &self.valid
    }
}

/// A heap, and the btree that [`Heap::insert`] maintains.
pub struct Heap {
    pub index: Index,
    pub table: Open,
}

impl Heap {
    pub fn try_open(table: Oid, index: &str, lock: Lock) -> Option<Self> {
        Self::with_index(Open::new(table, lock)?, index)
    }

    fn with_index(table: Open, index: &str) -> Option<Self> {
        Some(Self { index: Index::open(*table, index)?, table })
    }

    pub fn open(table: Oid, index: &str, lock: Lock) -> Self {
        Self::of(Open::new(table, lock), index)
    }

    /// For a table that has been opened, if it is still there.
    pub fn of(table: Option<Open>, index: &str) -> Self {
        table.and_then(|table| Self::with_index(table, index)).unwrap_or_else(|| {
            Error::new(
                Code::PREREQUISITE,
                "storage_missing: a table or index of ramal's has been dropped",
            )
            .hint("Try again. If it was dropped by hand, restore it from a backup.")
            .raise()
        })
    }

    pub fn insert(&self, row: &[Value]) -> Tid {
        let tuple = tuple::form(*self.table, row);
        // SAFETY: the tuple has the table's row type.
        let tid = unsafe {
            pg_sys::heap_insert(
                self.table.raw(),
                tuple,
                pg_sys::GetCurrentCommandId(true),
                0,
                null_mut(),
            );
            let tid = (*tuple).t_self.into();
            pg_sys::heap_freetuple(tuple);
            tid
        };
        self.add_to_index(row, tid);
        tid
    }

    fn entry_for(&self, row: &[Value]) -> ([Datum; MAX_KEYS], [bool; MAX_KEYS]) {
        let (mut datums, mut nulls) = ([Datum::null(); MAX_KEYS], [false; MAX_KEYS]);
        let definition = self.index.definition();
        // SAFETY: `indkey` has an item for each column, none of which is an expression.
        let numbers = unsafe { definition.indkey.values.as_slice(definition.indnatts as usize) };
        for (place, &number) in numbers.iter().enumerate() {
            let value = row[number as usize - 1];
            (datums[place], nulls[place]) = (value.unwrap_or(Datum::null()), value.is_none());
        }
        (datums, nulls)
    }

    /// Raises as `add_to_index` would, before the row is in the heap.
    pub fn refuse_if_too_long(&self, row: &[Value]) {
        /// nbtree's `BTMaxItemSize`: three fit on a page.
        const MAX_ENTRY: usize = (pg_sys::BLCKSZ as usize - 72) / 3 / 8 * 8;
        const SIZE_BITS: u16 = 0x1fff;
        let (mut datums, mut nulls) = self.entry_for(row);
        // SAFETY: there is a value for each of the index's columns.
        let entry = unsafe {
            &*pg_sys::index_form_tuple(self.index.shape(), datums.as_mut_ptr(), nulls.as_mut_ptr())
        };
        if usize::from(entry.t_info & SIZE_BITS) > MAX_ENTRY {
            Error::new(Code::LIMIT, "key_too_long: the row's key is too long for a branch")
                .hint("A branch needs 8 bytes more in a btree entry. Change this row on main.")
                .raise();
        }
    }

    pub fn add_to_index(&self, row: &[Value], tid: Tid) {
        let (mut datums, mut nulls) = self.entry_for(row);
        let (entry, check) =
            ((datums.as_mut_ptr(), nulls.as_mut_ptr()), IndexUniqueCheck::UNIQUE_CHECK_NO);
        // SAFETY: there is a value for each of the index's columns.
        unsafe { self.index.insert(*self.table, entry, tid, check, null_mut()) };
    }

    pub fn delete(&self, tid: Tid) {
        // SAFETY: Postgres checks the address.
        unsafe { pg_sys::simple_heap_delete(self.table.raw(), &mut tid.into()) }
    }

    /// A scan that has yet to [`Scan::seek`].
    pub fn scan(&self, view: View) -> Scan {
        Scan::new(*self.table, *self.index, view)
    }

    /// The rows whose first index columns have these values.
    pub fn matching(&self, view: View, prefix: &[Value]) -> Scan {
        let mut scan = self.scan(view);
        scan.seek(prefix);
        scan
    }

    /// What `read` makes of the first row that has these values and that it accepts. Quick where there is none.
    pub fn find_map<T>(
        &self,
        view: View,
        prefix: &[Value],
        read: impl FnMut(Slot) -> Option<T>,
    ) -> Option<T> {
        let must_scan = view.takes_predicate_locks() || may_have(*self.index, prefix);
        let mut scan = must_scan.then(|| self.matching(view, prefix))?;
        std::iter::from_fn(|| scan.forward()).find_map(read)
    }

    pub fn has(&self, view: View, prefix: &[Value]) -> bool {
        let probe = || probe::has(*self.table, *self.index, view, prefix);
        let probed = (!view.takes_predicate_locks()).then(probe).flatten();
        probed.unwrap_or_else(|| self.matching(view, prefix).forward().is_some())
    }

    pub fn delete_matching(&self, prefix: &[Value]) {
        let mut scan = self.matching(View::now(), prefix);
        while let Some(row) = scan.forward() {
            super::check_for_interrupts();
            self.delete(row.tid());
        }
    }
}

const NAME_BYTES: usize = pg_sys::NAMEDATALEN as usize;
const MAX_KEYS: usize = pg_sys::INDEX_MAX_KEYS as usize;

/// Fills `slot` with the row version at `tid`, whether or not it is still current.
pub fn fetch(table: Rel, tid: Tid, slot: &OwnedSlot) -> Option<Slot> {
    // SAFETY: the slot was made for a heap, and Postgres checks the address.
    let found = unsafe {
        let fetch = (*pg_sys::GetHeapamTableAmRoutine())
            .tuple_fetch_row_version
            .expect("heap fetches rows");
        pg_sys::ffi::pg_guard_ffi_boundary(|| {
            fetch(table.raw(), &mut tid.into(), View::any_version().raw(), slot.raw())
        })
    };
    found.then_some(**slot)
}

/// Locks the newest version of a row and puts it into `slot`. `None` if the row is gone.
pub fn lock_row(table: Rel, tid: Tid, exclusive: bool, slot: &OwnedSlot) -> Option<Slot> {
    use pg_sys::LockTupleMode::{LockTupleExclusive, LockTupleShare};
    let mode = if exclusive { LockTupleExclusive } else { LockTupleShare };
    let (wait, follow) =
        (pg_sys::LockWaitPolicy::LockWaitBlock, pg_sys::TUPLE_LOCK_FLAG_FIND_LAST_VERSION as u8);
    // SAFETY: the slot was made for this heap.
    let outcome = unsafe {
        let (command, mut failure) = (pg_sys::GetCurrentCommandId(true), Default::default());
        pg_sys::table_tuple_lock(
            table.raw(),
            &mut tid.into(),
            View::now().raw(),
            slot.raw(),
            command,
            mode,
            wait,
            follow,
            &mut failure,
        )
    };
    (outcome == pg_sys::TM_Result::TM_Ok).then_some(**slot)
}

/// Replaces each row of a table that has no indexes with what `change` returns, or deletes it.
pub fn rewrite(table: Rel, view: View, mut change: impl FnMut(Slot) -> Option<tuple::Row>) {
    for_each_row(table, view, |slot| {
        let mut tid = slot.tid().into();
        // SAFETY: the address is that of a row of the table, and the new row has its shape.
        unsafe {
            let Some(row) = change(slot) else {
                return pg_sys::simple_heap_delete(table.raw(), &mut tid);
            };
            let how = (pg_sys::GetCurrentCommandId(true), null_mut(), true);
            let outcome = compat::heap_update(
                table.raw(),
                (&mut tid, tuple::form(table, &row)),
                how,
                &mut Default::default(),
                &mut 0,
            );
            assert_eq!(outcome, pg_sys::TM_Result::TM_Ok, "a table that no one else writes");
        }
    });
}

/// What `visit` allocates is freed after each row.
pub fn for_each_row(table: Rel, view: View, mut visit: impl FnMut(Slot)) {
    let (mut rows, scratch) = (WholeScan::new(table, view), memory::Scratch::new());
    while let Some(row) = rows.step(ScanDirection::ForwardScanDirection) {
        scratch.fresh(|| visit(row));
    }
}
