//! Scans of a heap from end to end.

use crate::pg::relation::Rel;
use crate::pg::tuple::{OwnedSlot, Slot, View};
use pgrx::pg_sys::{self, ScanDirection};
use std::ops::Range;
use std::ptr::null_mut;

/// A sequential scan that always starts at the first block. It owns no Rust memory.
pub struct WholeScan {
    scan: pg_sys::TableScanDesc,
    slot: OwnedSlot,
    /// The blocks that have yet to be prefetched, and the addresses that are left of the one before them.
    blocks_ahead: Range<u32>,
    bytes_ahead: Range<usize>,
}

impl WholeScan {
    pub fn new(table: Rel, view: View) -> Self {
        // SAFETY: the table is open.
        let scan = unsafe {
            pg_sys::table_beginscan_strat(table.raw(), view.raw(), 0, null_mut(), true, false)
        };
        Self {
            scan,
            slot: OwnedSlot::new(table),
            blocks_ahead: 0..table.blocks(),
            bytes_ahead: 0..0,
        }
    }

    pub fn step(&mut self, direction: ScanDirection::Type) -> Option<Slot> {
        // SAFETY: the scan is live, and the slot was made for its table.
        unsafe { pg_sys::table_scan_getnextslot(self.scan, direction, self.slot.raw()) }
            .then_some(*self.slot)
    }

    /// For a caller that does little with each row.
    ///
    /// # Safety
    /// An error may jump over the caller's frames: they hold nothing that needs dropping.
    #[inline]
    pub unsafe fn step_unguarded(&mut self, direction: ScanDirection::Type) -> Option<Slot> {
        // SAFETY: the scan is live, and the slot was made for its table.
        unsafe {
            let next = (*(*(*self.scan).rs_rd).rd_tableam)
                .scan_getnextslot
                .expect("a table can be scanned");
            let row = next(self.scan, direction, self.slot.raw()).then_some(*self.slot)?;
            self.prefetch_after(row.tid().block);
            Some(row)
        }
    }

    /// Brings a little of the next block into the processor's cache. Checking its rows' visibility would miss on each.
    #[inline]
    fn prefetch_after(&mut self, block: u32) {
        const BYTES_PER_ROW: usize = 3 * CACHE_LINE;
        if block + 1 >= self.blocks_ahead.start {
            self.blocks_ahead.start = block + 1;
            self.bytes_ahead =
                self.blocks_ahead.next().map_or(0..0, |next| self.addresses_of(next));
        }
        let Range { start, end } = self.bytes_ahead;
        self.bytes_ahead.start = end.min(start + BYTES_PER_ROW);
        (start..self.bytes_ahead.start).step_by(CACHE_LINE).for_each(prefetch);
    }

    /// Where a block is in shared memory just now, if it is.
    fn addresses_of(&self, block: u32) -> Range<usize> {
        // SAFETY: the block exists.
        unsafe {
            let fork = pg_sys::ForkNumber::MAIN_FORKNUM;
            match pg_sys::PrefetchBuffer((*self.scan).rs_rd, fork, block).recent_buffer {
                ..=0 => 0..0,
                buffer => {
                    let start = pg_sys::BufferGetPage(buffer).addr();
                    start..start + pg_sys::BLCKSZ as usize
                }
            }
        }
    }
}

const CACHE_LINE: usize = 64;

#[inline]
fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which reads nothing and cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address as *const i8, std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

impl Drop for WholeScan {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: begun in `new`, and ended only here.
            unsafe { pg_sys::table_endscan(self.scan) }
        }
    }
}
