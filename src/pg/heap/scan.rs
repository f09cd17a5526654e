//! Scans of a heap through a btree.

use super::keys::{scan_key, set_argument};
use crate::pg::relation::Rel;
use crate::pg::tuple::{OwnedSlot, Slot, View};
use crate::pg::value::Value;
use crate::pg::{compat, memory};
use pgrx::pg_sys::{self, ScanDirection};
use std::ffi::c_int;
use std::ptr::null_mut;

/// A btree scan. It owns no Rust memory, so it can live in a memory context that an abort frees.
pub struct Scan {
    pub(super) table: Rel,
    pub(super) index: Rel,
    pub(super) view: View,
    pub(super) context: pg_sys::MemoryContext,
    pub(super) slot: OwnedSlot,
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
