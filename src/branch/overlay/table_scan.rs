//! Sequential and TID scans: main's rows that no shadow hides, then the branch's.
//!
//! Rows that the branch has inserted hide main's too. Where finding them takes a pass over the whole twin, that pass
//! returns the branch's rows as well, and the rest of main's follow. A scan that starts over keeps its order, as
//! heap's does: a subquery with a LIMIT must stand for the same rows each time.

use super::contents::Contents;
use super::hidden::{Hider, Pace};
use super::patch::heap;
use super::table::{self, Table};
use super::tid::{self, Address};
use super::{anchor, bitmap, fetch};
use crate::branch::errors::unsupported;
use crate::branch::storage::{self, Storage, Store};
use crate::pg::tuple::{Slot, Tid, View};
use crate::pg::{boundary, memory};
use pgrx::pg_sys::{
    self, ItemPointer, Relation, ScanDirection, ScanOptions, Snapshot, TableScanDesc,
    TupleTableSlot,
};
use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;

pub fn wrap(heap: pg_sys::TableAmRoutine) -> pg_sys::TableAmRoutine {
    pg_sys::TableAmRoutine {
        scan_begin: Some(begin),
        scan_end: Some(end),
        scan_rescan: Some(rescan),
        scan_getnextslot: Some(next),
        scan_set_tidrange: Some(set_range),
        scan_getnextslot_tidrange: Some(next_in_range),
        tuple_tid_valid: Some(is_valid),
        tuple_get_latest_tid: Some(latest),
        index_build_range_scan: Some(refuse_index_build),
        ..heap
    }
}

/// In `rs_flags`. Heap's own scans, begun before the table was patched or with nothing to merge, pass through.
pub const OURS: u32 = 1 << 31;

#[repr(C)]
struct TableScan {
    shared: pg_sys::TableScanDescData,
    table: &'static Table,
    storage: &'static Storage,
    context: pg_sys::MemoryContext,
    main: TableScanDesc,
    hider: Hider,
    /// Present while the scan is among the branch's rows.
    twin: Option<Contents>,
    /// It has turned to them before the end of main's.
    twin_is_early: bool,
    /// How many of main's rows it has met since it last started.
    passed: u64,
    /// After how many it turns early. Only its first pass can set this.
    turns_after: Option<u64>,
    /// Decided once, so that a cursor meets the rows in one order.
    reads_whole_twin: Option<bool>,
    range: Option<RangeInclusive<Tid>>,
}

unsafe fn ours<'a>(scan: TableScanDesc) -> Option<&'a mut TableScan> {
    // SAFETY: the caller passes a live scan that is no bitmap scan.
    unsafe { ((*scan).rs_flags & OURS != 0).then(|| &mut *scan.cast()) }
}

unsafe extern "C-unwind" fn begin(
    relation: Relation,
    snapshot: Snapshot,
    key_count: c_int,
    keys: pg_sys::ScanKey,
    parallel: pg_sys::ParallelTableScanDesc,
    flags: u32,
) -> TableScanDesc {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        let shared = pg_sys::TableScanDescData {
            rs_rd: relation,
            rs_snapshot: snapshot,
            rs_flags: flags | OURS,
            ..Default::default()
        };
        let table = table::of(relation);
        // The plan may be older than the table's growth.
        let check_size = |blocks| tid::refuse_if_too_large(table.rel.oid(), blocks);
        if flags & ScanOptions::SO_TYPE_BITMAPSCAN != 0 {
            check_size(table.rel.blocks());
            return bitmap::begin(shared);
        }
        // A scan runs in parallel only if its snapshot sees no change.
        let storage = (!snapshot.is_null() && parallel.is_null())
            .then(|| table.overlay_for(View::from_raw(snapshot)))
            .flatten();
        if storage.is_some() && (key_count > 0 || flags & ScanOptions::SO_TYPE_SAMPLESCAN != 0) {
            unsupported("sampling a table that the branch has changed").raise();
        }
        let main = heap!(scan_begin)(relation, snapshot, key_count, keys, parallel, flags);
        check_size((*main.cast::<pg_sys::HeapScanDescData>()).rs_nblocks);
        let Some(storage) = storage else { return main };
        let (context, hider) = (pg_sys::CurrentMemoryContext, Hider::new(table, Pace::TABLE_SCAN));
        memory::boxed(TableScan {
            shared,
            table,
            storage,
            context,
            main,
            hider,
            twin: None,
            twin_is_early: false,
            passed: 0,
            turns_after: None,
            reads_whole_twin: None,
            range: None,
        })
        .cast()
    })
}

unsafe extern "C-unwind" fn end(scan: TableScanDesc) {
    // SAFETY: Postgres passes a live scan, and does not use it again.
    boundary(|| unsafe {
        if bitmap::is_ours(scan) {
            return bitmap::end(scan);
        }
        let Some(ours) = ours(scan) else { return heap!(scan_end)(scan) };
        let main = ours.main;
        std::ptr::drop_in_place(ours);
        pg_sys::pfree(scan.cast());
        heap!(scan_end)(main);
    })
}

unsafe extern "C-unwind" fn rescan(
    scan: TableScanDesc,
    keys: pg_sys::ScanKey,
    set: bool,
    strategy: bool,
    sync: bool,
    pages: bool,
) {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        if bitmap::is_ours(scan) {
            return bitmap::rescan(scan);
        }
        let main = ours(scan).map_or(scan, |ours| {
            (ours.twin, ours.twin_is_early, ours.passed) = (None, false, 0);
            ours.hider.keep_order();
            ours.main
        });
        heap!(scan_rescan)(main, keys, set, strategy, sync, pages);
    })
}

unsafe extern "C-unwind" fn next(
    scan: TableScanDesc,
    direction: ScanDirection::Type,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        match ours(scan) {
            Some(ours) => boundary(|| ours.next(direction, slot)),
            None => heap!(scan_getnextslot)(scan, direction, slot),
        }
    }
}

unsafe extern "C-unwind" fn set_range(scan: TableScanDesc, low: ItemPointer, high: ItemPointer) {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        let main = ours(scan).map_or(scan, |ours| {
            ours.range = Some((*low).into()..=(*high).into());
            ours.main
        });
        heap!(scan_set_tidrange)(main, low, high);
    }
}

unsafe extern "C-unwind" fn next_in_range(
    scan: TableScanDesc,
    direction: ScanDirection::Type,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        if ours(scan).is_some() {
            next(scan, direction, slot)
        } else {
            heap!(scan_getnextslot_tidrange)(scan, direction, slot)
        }
    }
}

impl TableScan {
    /// A scan that has run off one end starts again from that end when it is turned around, so the two halves
    /// only need handing over to each other.
    #[inline]
    unsafe fn next(&mut self, direction: ScanDirection::Type, slot: *mut TupleTableSlot) -> bool {
        let forward = direction != ScanDirection::BackwardScanDirection;
        assert!(forward || !self.twin_is_early, "only a scrolling query goes backward");
        let next_on_main = if self.range.is_some() {
            heap!(scan_getnextslot_tidrange)
        } else {
            heap!(scan_getnextslot)
        };
        // SAFETY: the caller passes a slot of the table; the snapshot lives as long as the scan.
        unsafe {
            let view = View::from_raw(self.shared.rs_snapshot);
            loop {
                let Some(twin) = &mut self.twin else {
                    if self.turns_after == Some(self.passed) && !self.twin_is_early {
                        self.twin_is_early = true;
                    } else if next_on_main(self.main, direction, slot) {
                        self.passed += 1;
                        let is_hidden = self.hider.hides(self.storage, Slot::from_raw(slot), view);
                        if self.hider.awaits_twin() {
                            self.turns_after.get_or_insert(self.passed);
                            self.reads_whole_twin = Some(true);
                        }
                        if is_hidden {
                            continue;
                        }
                        return true;
                    } else if !forward || self.twin_is_early {
                        return false;
                    }
                    self.turn_to_twin(view);
                    continue;
                };
                let in_range = |stored: Slot| {
                    self.range
                        .as_ref()
                        .is_none_or(|range| range.contains(&tid::in_twin(stored.tid()).into()))
                };
                let stored = twin.step(direction);
                self.hider.load_from_twin(self.storage, stored);
                match stored {
                    Some(stored) if storage::is_anchor(stored) || !in_range(stored) => {}
                    Some(stored) => {
                        fetch::show(self.storage, stored, slot);
                        return true;
                    }
                    None if forward && !self.twin_is_early => {
                        pg_sys::ExecClearTuple(slot);
                        return false;
                    }
                    None => self.twin = None,
                }
            }
        }
    }

    fn turn_to_twin(&mut self, view: View) {
        let whole = *self.reads_whole_twin.get_or_insert_with(|| {
            let known = self.hider.known();
            known >= Contents::enough_for_whole(self.storage, Store::Twin, known)
        });
        self.twin = Some(memory::within(self.context, || {
            Contents::new(self.storage, Store::Twin, view, self.table.content, whole)
        }));
    }
}

unsafe extern "C-unwind" fn is_valid(scan: TableScanDesc, pointer: ItemPointer) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        match (ours(scan), Address::from(*pointer)) {
            (None, _) => heap!(tuple_tid_valid)(scan, pointer),
            (Some(ours), Address::Main(tid)) => heap!(tuple_tid_valid)(ours.main, &mut tid.into()),
            (Some(ours), Address::Twin(tid)) => {
                tid.offset != 0 && tid.block < ours.storage.heap(Store::Twin).table.blocks()
            }
        }
    })
}

/// For WHERE CURRENT OF. The versions of a row of main's go on from its anchor.
unsafe extern "C-unwind" fn latest(scan: TableScanDesc, pointer: ItemPointer) {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        let Some(ours) = ours(scan) else { return heap!(tuple_get_latest_tid)(scan, pointer) };
        let (start, is_anchor) = match Address::from(*pointer) {
            Address::Twin(tid) => (Some(tid), false),
            Address::Main(tid) => {
                *pointer = tid.into();
                heap!(tuple_get_latest_tid)(ours.main, pointer);
                (anchor::existing(ours.table, ours.storage, tid), true)
            }
        };
        let Some(start) = start else { return };
        let versions = pg_sys::table_beginscan_tid(
            ours.storage.heap(Store::Twin).table.raw(),
            ours.shared.rs_snapshot,
        );
        let mut newest = start.into();
        pg_sys::table_tuple_get_latest_tid(versions, &mut newest);
        pg_sys::table_endscan(versions);
        if !is_anchor || Tid::from(newest) != start {
            *pointer = tid::in_twin(newest);
        }
    })
}

/// It would take a scan of ours for heap's own.
unsafe extern "C-unwind" fn refuse_index_build(
    _: Relation,
    _: Relation,
    _: *mut pg_sys::IndexInfo,
    _: bool,
    _: bool,
    _: bool,
    _: pg_sys::BlockNumber,
    _: pg_sys::BlockNumber,
    _: pg_sys::IndexBuildCallback,
    _: *mut c_void,
    _: TableScanDesc,
) -> f64 {
    boundary(|| unsupported("building or checking an index").raise())
}
