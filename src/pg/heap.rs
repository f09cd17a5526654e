//! Reading and writing a heap through one of its btrees, with no SQL, privileges or triggers.

use super::backend::{Local, empty_map};
use super::relation::{Lock, Open, Rel};
use super::tuple::{self, OwnedSlot, Slot, Tid, View};
use super::value::Value;
use super::{Code, Datum, Error, Oid, compat, memory};
use pgrx::pg_sys::{self, IndexUniqueCheck, ScanDirection};
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::cmp::Ordering;
use std::ffi::c_int;
use std::ptr::null_mut;

/// An index that ramal maintains by hand. It is found by name, as REINDEX CONCURRENTLY changes its OID.
pub struct Index {
    valid: Open,
    name: String,
    /// The other versions that a concurrent reindex has at the moment, which need each new entry too.
    copies: OnceCell<Vec<Open>>,
}

impl Index {
    pub fn open(table: Rel, name: &str) -> Option<Self> {
        let valid =
            table.indexes().into_iter().find(|index| index.raw_name() == name.as_bytes())?;
        valid.lock(Lock::Read);
        Some(Self { valid, name: name.to_owned(), copies: OnceCell::new() })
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
            **index != *self.valid
                && index.definition().indisready
                && index.raw_name().starts_with(self.name.as_bytes())
        };
        // SAFETY: the caller's promise; a copy has the same columns.
        unsafe {
            for copy in
                self.copies.get_or_init(|| table.indexes().into_iter().filter(is_copy).collect())
            {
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
        let table = Open::new(table, lock)?;
        Some(Self { index: Index::open(*table, index)?, table })
    }

    pub fn open(table: Oid, index: &str, lock: Lock) -> Self {
        Self::try_open(table, index, lock).unwrap_or_else(|| {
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

    pub fn add_to_index(&self, row: &[Value], tid: Tid) {
        let (mut datums, mut nulls) = ([Datum::null(); MAX_KEYS], [false; MAX_KEYS]);
        let definition = self.index.definition();
        // SAFETY: the index is a btree on plain columns of the table.
        unsafe {
            for (place, &number) in
                definition.indkey.values.as_slice(definition.indnatts as usize).iter().enumerate()
            {
                let value = row[number as usize - 1];
                (datums[place], nulls[place]) = (value.unwrap_or(Datum::null()), value.is_none());
            }
            self.index.insert(
                *self.table,
                (datums.as_mut_ptr(), nulls.as_mut_ptr()),
                tid,
                IndexUniqueCheck::UNIQUE_CHECK_NO,
                null_mut(),
            );
        }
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

    pub fn delete_matching(&self, prefix: &[Value]) {
        let mut scan = self.matching(View::now(), prefix);
        while let Some(row) = scan.forward() {
            super::check_for_interrupts();
            self.delete(row.tid());
        }
    }
}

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

/// A btree scan. It owns no Rust memory, so it can live in a memory context that an abort frees.
pub struct Scan {
    table: Rel,
    index: Rel,
    view: View,
    context: pg_sys::MemoryContext,
    slot: OwnedSlot,
    scan: pg_sys::IndexScanDesc,
    keys: *mut pg_sys::ScanKeyData,
    /// How many equalities and bounds `keys` has.
    form: (usize, usize),
}

impl Scan {
    pub fn new(table: Rel, index: Rel, view: View) -> Self {
        // SAFETY: reads the backend's state.
        let context = unsafe { pg_sys::CurrentMemoryContext };
        Self {
            table,
            index,
            view,
            context,
            slot: OwnedSlot::new(table),
            scan: null_mut(),
            keys: null_mut(),
            form: (0, 0),
        }
    }

    /// Starts over at the rows whose first index columns have these values, which must outlive the scan.
    pub fn seek(&mut self, prefix: &[Value]) {
        self.restart(prefix, &[]);
    }

    /// Like `seek`, with the next column between two bounds, both included.
    pub fn seek_between(&mut self, prefix: &[Value], low: Value, high: Value) {
        self.restart(prefix, &[low, high]);
    }

    pub fn look_through(&mut self, view: View) {
        self.view = view;
    }

    fn restart(&mut self, prefix: &[Value], bounds: &[Value]) {
        let count = prefix.len() + bounds.len();
        // SAFETY: `keys` has `count` items, for a scan that was begun with as many.
        memory::within(self.context, || unsafe {
            if self.scan.is_null() || self.form != (prefix.len(), bounds.len()) {
                self.end();
                self.form = (prefix.len(), bounds.len());
                self.keys = pg_sys::palloc(count * size_of::<pg_sys::ScanKeyData>()).cast();
                let equalities =
                    (0..prefix.len()).map(|place| (place, pg_sys::BTEqualStrategyNumber));
                let limits =
                    [pg_sys::BTGreaterEqualStrategyNumber, pg_sys::BTLessEqualStrategyNumber];
                let limits =
                    limits.into_iter().take(bounds.len()).map(|strategy| (prefix.len(), strategy));
                for (at, (place, strategy)) in equalities.chain(limits).enumerate() {
                    self.keys.add(at).write(scan_key(self.index, place, strategy));
                }
                self.scan = compat::begin_index_scan(
                    self.table.raw(),
                    self.index.raw(),
                    self.view.raw(),
                    count,
                    0,
                );
            }
            for (at, &value) in prefix.iter().chain(bounds).enumerate() {
                set_argument(&mut *self.keys.add(at), value);
            }
            (*self.scan).xs_snapshot = self.view.raw();
            pg_sys::index_rescan(self.scan, self.keys, count as c_int, null_mut(), 0);
        });
    }

    pub fn forward(&mut self) -> Option<Slot> {
        self.step(ScanDirection::ForwardScanDirection)
    }

    pub fn backward(&mut self) -> Option<Slot> {
        self.step(ScanDirection::BackwardScanDirection)
    }

    pub fn step(&mut self, direction: ScanDirection::Type) -> Option<Slot> {
        assert!(!self.scan.is_null(), "a scan that has been positioned");
        // SAFETY: the scan and the slot are live.
        let found = memory::within(self.context, || unsafe {
            pg_sys::index_getnext_slot(self.scan, direction, self.slot.raw())
        });
        found.then_some(*self.slot)
    }

    /// The first row that has these values and satisfies `wanted`.
    pub fn find(&mut self, prefix: &[Value], mut wanted: impl FnMut(Slot) -> bool) -> Option<Slot> {
        self.seek(prefix);
        std::iter::from_fn(|| self.forward()).find(|&row| wanted(row))
    }

    pub fn raw(&self) -> (pg_sys::IndexScanDesc, Slot) {
        (self.scan, *self.slot)
    }

    fn end(&mut self) {
        if !self.scan.is_null() {
            // SAFETY: both were allocated in `restart`.
            unsafe {
                pg_sys::index_endscan(std::mem::take(&mut self.scan));
                pg_sys::pfree(self.keys.cast());
            }
        }
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.end();
        }
    }
}

/// A key that compares a btree's column with a value of its own type, yet to be set.
pub fn scan_key(index: Rel, place: usize, strategy: u32) -> pg_sys::ScanKeyData {
    /// A family, an input type and a strategy.
    type Operator = (Oid, Oid, u32);
    static FUNCTIONS: Local<RefCell<FxHashMap<Operator, Oid>>> = Local::new(empty_map());
    assert!(place < index.definition().indnkeyatts as usize);
    // SAFETY: the place is a key column of the open btree.
    unsafe {
        let index = &*index.raw();
        let (family, input) = (*index.rd_opfamily.add(place), *index.rd_opcintype.add(place));
        let known = FUNCTIONS.borrow().get(&(family, input, strategy)).copied();
        let function = known.unwrap_or_else(|| {
            let function = pg_sys::get_opcode(pg_sys::get_opfamily_member(
                family,
                input,
                input,
                strategy as i16,
            ));
            if super::catalog::is_builtin(function) {
                FUNCTIONS.borrow_mut().insert((family, input, strategy), function);
            }
            function
        });
        let (mut key, collation) =
            (pg_sys::ScanKeyData::default(), *index.rd_indcollation.add(place));
        pg_sys::ScanKeyEntryInitialize(
            &mut key,
            0,
            place as i16 + 1,
            strategy as u16,
            Oid::INVALID,
            collation,
            function,
            Datum::null(),
        );
        key
    }
}

/// NULL finds the rows where the column is NULL.
pub fn set_argument(key: &mut pg_sys::ScanKeyData, value: Value) {
    key.sk_argument = value.unwrap_or(Datum::null());
    key.sk_flags =
        if value.is_none() { (pg_sys::SK_ISNULL | pg_sys::SK_SEARCHNULL) as c_int } else { 0 };
}

/// The order of two keys in a btree, from its column `first` on.
pub fn compare_keys(
    index: Rel,
    first: usize,
    pairs: impl Iterator<Item = (Value, Value)>,
) -> Ordering {
    const INTEGERS: Oid = pg_sys::INTEGER_BTREE_FAM_OID;
    const DESCENDING: i16 = 1;
    const NULLS_FIRST: i16 = 2;
    let compare = |(place, pair): (usize, (Value, Value))| {
        assert!(place < index.definition().indnkeyatts as usize);
        // SAFETY: the place is a key column of the open btree, whose first support function compares.
        unsafe {
            let option = *(*index.raw()).rd_indoption.add(place);
            let (order, reversed) = match pair {
                // The usual keys, without two calls into Postgres.
                (Some(a), Some(b)) if *(*index.raw()).rd_opfamily.add(place) == INTEGERS => {
                    ((a.value() as i64).cmp(&(b.value() as i64)), option & DESCENDING != 0)
                }
                (Some(a), Some(b)) => {
                    let function = pg_sys::index_getprocinfo(index.raw(), place as i16 + 1, 1);
                    let sign = pg_sys::FunctionCall2Coll(
                        function,
                        *(*index.raw()).rd_indcollation.add(place),
                        a,
                        b,
                    );
                    ((sign.value() as i32).cmp(&0), option & DESCENDING != 0)
                }
                (a, b) => (a.is_none().cmp(&b.is_none()), option & NULLS_FIRST != 0),
            };
            if reversed { order.reverse() } else { order }
        }
    };
    (first..).zip(pairs).map(compare).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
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

/// A sequential scan. Like [`Scan`], it owns no Rust memory.
pub struct WholeScan {
    scan: pg_sys::TableScanDesc,
    slot: OwnedSlot,
}

impl WholeScan {
    pub fn new(table: Rel, view: View) -> Self {
        // SAFETY: the table is open.
        Self {
            scan: unsafe { pg_sys::table_beginscan(table.raw(), view.raw(), 0, null_mut()) },
            slot: OwnedSlot::new(table),
        }
    }

    pub fn step(&mut self, direction: ScanDirection::Type) -> Option<Slot> {
        // SAFETY: the scan is live, and the slot was made for its table.
        unsafe { pg_sys::table_scan_getnextslot(self.scan, direction, self.slot.raw()) }
            .then_some(*self.slot)
    }
}

impl Drop for WholeScan {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: begun in `new`, and ended only here.
            unsafe { pg_sys::table_endscan(self.scan) }
        }
    }
}
