//! The branch's side of an index scan, worked out in memory from all its rows of the table.
//!
//! It serves a nearest-neighbour search, exactly; and an index that has no twin, as BRIN never does and a new
//! index may not yet.

use super::index_scan::Head;
use super::patch::heap;
use super::table::{Index, Table};
use super::{fetch, tid};
use crate::branch::storage::{self, Storage, Store};
use crate::pg::indexing::IndexValues;
use crate::pg::tuple::{OwnedSlot, Row, View};
use crate::pg::value::{Value, split};
use crate::pg::{Datum, Oid, check_for_interrupts, heap::compare_keys, memory};
use pgrx::pg_sys::{self, IndexScanDescData, ScanDirection, ScanKeyData};
use std::cmp::Ordering;
use std::ffi::c_int;
use std::ptr::null_mut;

struct Item {
    head: Head,
    /// What it is sorted by: the index's values, or the distances.
    order: Row,
}

pub struct Listed {
    table: &'static Table,
    index: &'static Index,
    storage: &'static Storage,
    context: pg_sys::MemoryContext,
    values: Option<IndexValues>,
    items: Vec<Item>,
    /// From -1, before the first, to the length, after the last.
    position: isize,
    marked: isize,
}

impl Listed {
    pub fn new(table: &'static Table, index: &'static Index, storage: &'static Storage) -> Self {
        Self {
            table,
            index,
            storage,
            context: memory::child(),
            values: None,
            items: Vec::new(),
            position: -1,
            marked: -1,
        }
    }

    pub fn release(&mut self) {
        self.items = Vec::new();
        // SAFETY: the context is this list's own, and it is not used again.
        unsafe { pg_sys::MemoryContextDelete(self.context) };
    }

    /// # Safety
    /// `scan` is a live scan of this index, with its keys set.
    pub unsafe fn fill(&mut self, scan: &IndexScanDescData, ordered: bool) {
        (self.items, self.position) = (Vec::new(), -1);
        // SAFETY: the caller's promise; nothing of the last fill is used again.
        unsafe {
            pg_sys::MemoryContextReset(self.context);
            memory::within(self.context, || self.collect(scan));
            let (index, key_count) =
                (*self.index.rel, self.index.rel.definition().indnkeyatts as usize);
            if scan.numberOfOrderBys > 0 {
                self.items.sort_by(|a, b| compare_distances(scan, &a.order, &b.order));
            } else if ordered {
                self.items.sort_by(|a, b| {
                    compare_keys(
                        index,
                        0,
                        a.order.iter().copied().zip(b.order.iter().copied()).take(key_count),
                    )
                });
            }
        }
    }

    unsafe fn collect(&mut self, scan: &IndexScanDescData) {
        let values = *self.values.insert(IndexValues::new(*self.index.rel));
        let slot = OwnedSlot::new(*self.table.rel);
        // SAFETY: the caller's promise. Each index entry is the root of the chain that the row was found in.
        unsafe {
            // Any row that is not dead may be the one that a dirty scan has to wait for.
            let mut dirty = pg_sys::SnapshotData {
                snapshot_type: pg_sys::SnapshotType::SNAPSHOT_DIRTY,
                ..Default::default()
            };
            let is_mvcc = (*scan.xs_snapshot).snapshot_type == pg_sys::SnapshotType::SNAPSHOT_MVCC;
            let view = View::from_raw(if is_mvcc { scan.xs_snapshot } else { &raw mut dirty });
            let rows = self.storage.all(Store::Twin, view, self.table.content);
            let (entries, stored) = rows.raw();
            while let Some(&root) =
                pg_sys::index_getnext_tid(entries, ScanDirection::ForwardScanDirection).as_ref()
            {
                check_for_interrupts();
                while pg_sys::index_fetch_heap(entries, stored.raw()) {
                    if !storage::is_anchor(stored) {
                        fetch::show(self.storage, stored, slot.raw());
                        let item = values.of(*slot).and_then(|row| self.item(scan, root, row));
                        self.items.extend(item);
                    }
                    if !(*entries).xs_heap_continue {
                        break;
                    }
                }
            }
        }
        self.items.dedup_by_key(|item| crate::pg::tuple::Tid::from(item.head.tid));
    }

    unsafe fn item(
        &self,
        scan: &IndexScanDescData,
        tid: pg_sys::ItemPointerData,
        row: Row,
    ) -> Option<Item> {
        // SAFETY: the keys are the scan's, and the row has the index's columns.
        unsafe {
            let verdicts = keys(scan.keyData, scan.numberOfKeys)
                .iter()
                .map(|key| self.index.is_btree.then(|| satisfies(key, &row)).flatten());
            let recheck = verdicts.into_iter().try_fold(false, |recheck, verdict| {
                (verdict != Some(false)).then_some(recheck || verdict.is_none())
            })?;
            let (mut datums, mut nulls) = split(row.iter().copied());
            let mut head = Head { tid, recheck, ..Default::default() };
            let mut order = distances(scan, &row);
            if self.index.is_btree {
                head.index_tuple = pg_sys::index_form_tuple(
                    self.index.rel.shape(),
                    datums.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                );
                pg_sys::index_deform_tuple(
                    head.index_tuple,
                    self.index.rel.shape(),
                    datums.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                );
                order = datums
                    .iter()
                    .zip(&nulls)
                    .map(|(&datum, &null)| (!null).then_some(datum))
                    .collect();
            } else if scan.xs_want_itup && !scan.xs_hitupdesc.is_null() {
                head.heap_tuple = pg_sys::heap_form_tuple(
                    scan.xs_hitupdesc,
                    datums.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                );
            }
            Some(Item { head, order })
        }
    }

    pub fn step(&mut self, direction: ScanDirection::Type) -> Option<Head> {
        let count = self.items.len() as isize;
        self.position = match direction {
            ScanDirection::BackwardScanDirection if self.position == -1 => count - 1,
            ScanDirection::BackwardScanDirection => self.position - 1,
            _ => (self.position + 1).min(count),
        };
        self.current().map(|item| item.head)
    }

    fn current(&self) -> Option<&Item> {
        self.items.get(usize::try_from(self.position).ok()?)
    }

    pub fn mark(&mut self) {
        self.marked = self.position;
    }

    pub fn restore(&mut self) {
        self.position = self.marked;
    }

    /// # Safety
    /// The bitmap is live.
    pub unsafe fn add_to(&self, bitmap: *mut pg_sys::TIDBitmap) -> i64 {
        // SAFETY: the caller's promise.
        self.items.iter().for_each(|item| unsafe {
            pg_sys::tbm_add_tuples(bitmap, &mut tid::in_twin(item.head.tid), 1, item.head.recheck)
        });
        self.items.len() as i64
    }

    /// Whether the current item comes before the row that `main` is on. Reports the winner's distance to `outer`.
    ///
    /// # Safety
    /// `main` is on a row, and `outer` is the scan that this list was filled for.
    pub unsafe fn is_nearer(
        &mut self,
        main: &IndexScanDescData,
        outer: &mut IndexScanDescData,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let reported = || {
                (0..outer.numberOfOrderBys as usize)
                    .map(|at| {
                        (!*main.xs_orderbynulls.add(at)).then(|| *main.xs_orderbyvals.add(at))
                    })
                    .collect()
            };
            // A lower bound will do: the executor sorts such rows again. Otherwise the index need not report any.
            let on_main = memory::within(self.context, || {
                if main.xs_recheckorderby {
                    Some(reported())
                } else {
                    self.distances_on_main(main, outer)
                }
            });
            // A row without a distance is one that the snapshot does not see; the executor passes over it.
            let nearer = self.current().filter(|item| {
                on_main
                    .as_ref()
                    .is_some_and(|on_main| compare_distances(outer, &item.order, on_main).is_lt())
            });
            let is_nearer = nearer.is_some();
            self.report(
                outer,
                &nearer.map(|item| item.order.clone()).or(on_main).unwrap_or_default(),
            );
            outer.xs_recheckorderby = !is_nearer && main.xs_recheckorderby;
            is_nearer
        }
    }

    unsafe fn distances_on_main(
        &self,
        main: &IndexScanDescData,
        outer: &IndexScanDescData,
    ) -> Option<Row> {
        let slot = OwnedSlot::new(*self.table.rel);
        // SAFETY: the caller's promise; the fetch is this function's own.
        unsafe {
            let (fetch, mut tid) =
                (heap!(index_fetch_begin)(self.table.rel.raw()), main.xs_heaptid);
            let found = pg_sys::ffi::pg_guard_ffi_boundary(|| {
                heap!(index_fetch_tuple)(
                    fetch,
                    &mut tid,
                    outer.xs_snapshot,
                    slot.raw(),
                    &mut false,
                    null_mut(),
                )
            });
            heap!(index_fetch_end)(fetch);
            found.then(|| self.values?.of(*slot).map(|row| distances(outer, &row)))?
        }
    }

    /// # Safety
    /// `outer` is the scan that this list was filled for.
    pub unsafe fn report_distance(&self, outer: &mut IndexScanDescData) {
        outer.xs_recheckorderby = false;
        // SAFETY: the caller's promise.
        self.current().inspect(|item| unsafe { self.report(outer, &item.order) });
    }

    unsafe fn report(&self, outer: &mut IndexScanDescData, distances: &[Value]) {
        let distance = |at| distances.get(at).copied().flatten();
        let places = 0..outer.numberOfOrderBys as usize;
        let (datums, nulls): (Vec<Datum>, Vec<bool>) = places
            .map(|at| (distance(at).unwrap_or(Datum::null()), distance(at).is_none()))
            .unzip();
        (outer.xs_orderbyvals, outer.xs_orderbynulls) =
            memory::within(self.context, || (memory::array(&datums), memory::array(&nulls)));
    }
}

unsafe fn keys<'a>(keys: *mut ScanKeyData, count: c_int) -> &'a [ScanKeyData] {
    // SAFETY: the caller passes a scan's keys and their number.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(keys, count as usize) } }
}

unsafe fn call(key: &ScanKeyData, row: &[Value]) -> Value {
    let value = row[key.sk_attno as usize - 1]
        .filter(|_| key.sk_flags & pg_sys::SK_ISNULL as c_int == 0)?;
    // SAFETY: the key's operator takes the column on its left.
    Some(unsafe {
        pg_sys::FunctionCall2Coll(
            std::ptr::from_ref(&key.sk_func).cast_mut(),
            key.sk_collation,
            value,
            key.sk_argument,
        )
    })
}

/// `None` for a key that only the executor can judge.
unsafe fn satisfies(key: &ScanKeyData, row: &[Value]) -> Option<bool> {
    let has = |flag: u32| key.sk_flags & flag as c_int != 0;
    let is_null = row[key.sk_attno as usize - 1].is_none();
    match () {
        _ if has(pg_sys::SK_ROW_HEADER | pg_sys::SK_SEARCHARRAY) => None,
        _ if has(pg_sys::SK_SEARCHNULL) => Some(is_null),
        _ if has(pg_sys::SK_SEARCHNOTNULL) => Some(!is_null),
        // SAFETY: a plain key of a btree scan.
        _ => Some(unsafe { call(key, row) }.is_some_and(|result| result.value() as u8 != 0)),
    }
}

unsafe fn distances(scan: &IndexScanDescData, row: &[Value]) -> Row {
    // SAFETY: the caller passes a live scan, and a row with its index's columns.
    unsafe {
        keys(scan.orderByData, scan.numberOfOrderBys).iter().map(|key| call(key, row)).collect()
    }
}

/// Nulls come last.
unsafe fn compare_distances(scan: &IndexScanDescData, a: &[Value], b: &[Value]) -> Ordering {
    // SAFETY: each distance has the result type of its operator, whose default order the index promises.
    let compare = |(key, pair): (&ScanKeyData, (&Value, &Value))| unsafe {
        let (Some(a), Some(b)) = pair else { return pair.0.is_none().cmp(&pair.1.is_none()) };
        let kind = pg_sys::lookup_type_cache(
            pg_sys::get_func_rettype(key.sk_func.fn_oid),
            pg_sys::TYPECACHE_CMP_PROC_FINFO as c_int,
        );
        (pg_sys::FunctionCall2Coll(&raw mut (*kind).cmp_proc_finfo, Oid::INVALID, *a, *b).value()
            as i32)
            .cmp(&0)
    };
    // SAFETY: the caller passes a live scan.
    let keys = unsafe { keys(scan.orderByData, scan.numberOfOrderBys) };
    keys.iter()
        .zip(a.iter().zip(b))
        .map(compare)
        .find(|order| order.is_ne())
        .unwrap_or(Ordering::Equal)
}
