//! Bitmap scans, whose bitmaps hold addresses of both main's rows and the twin's.

use super::patch::heap;
use super::table_scan::OURS;
use super::{fetch, tid};
use crate::pg::compat::{self, MAX_ROWS_PER_PAGE};
use crate::pg::tuple::Tid;
use crate::pg::{boundary, memory};
use pgrx::pg_sys::{self, TBMIterateResult, TIDBitmap, TableScanDesc, TupleTableSlot};

pub fn wrap(heap: pg_sys::TableAmRoutine) -> pg_sys::TableAmRoutine {
    pg_sys::TableAmRoutine {
        #[cfg(not(feature = "pg18"))]
        scan_bitmap_next_block: Some(next_block),
        scan_bitmap_next_tuple: Some(next_row),
        ..heap
    }
}

#[repr(C)]
struct BitmapScan {
    shared: pg_sys::TableScanDescData,
    fetch: *mut pg_sys::IndexFetchTableData,
    block: u32,
    offsets: [u16; MAX_ROWS_PER_PAGE],
    unread: std::ops::Range<usize>,
    #[cfg(feature = "pg18")]
    recheck: bool,
}

pub unsafe fn is_ours(scan: TableScanDesc) -> bool {
    let marks = OURS | pg_sys::ScanOptions::SO_TYPE_BITMAPSCAN;
    // SAFETY: the caller passes a live scan.
    unsafe { (*scan).rs_flags & marks == marks }
}

pub unsafe fn begin(shared: pg_sys::TableScanDescData) -> TableScanDesc {
    // SAFETY: the caller passes the description of a scan of a patched table.
    let fetch = unsafe { fetch::begin(shared.rs_rd) };
    let scan = BitmapScan {
        shared,
        fetch,
        block: 0,
        offsets: [0; MAX_ROWS_PER_PAGE],
        unread: 0..0,
        #[cfg(feature = "pg18")]
        recheck: false,
    };
    memory::boxed(scan).cast()
}

pub unsafe fn rescan(scan: TableScanDesc) {
    // SAFETY: the caller passes a scan of ours.
    unsafe { (*scan.cast::<BitmapScan>()).unread = 0..0 };
}

pub unsafe fn end(scan: TableScanDesc) {
    // SAFETY: the caller passes a scan of ours, and does not use it again.
    unsafe {
        fetch::end((*scan.cast::<BitmapScan>()).fetch);
        pg_sys::pfree(scan.cast());
    }
}

impl BitmapScan {
    unsafe fn turn_to(&mut self, page: *mut TBMIterateResult) {
        // SAFETY: the caller passes the iterator's current page.
        unsafe {
            (self.block, self.unread) =
                ((*page).blockno, 0..compat::page_offsets(page, &mut self.offsets))
        };
    }

    unsafe fn next_on_page(&mut self, slot: *mut TupleTableSlot) -> bool {
        let (block, fetch, snapshot) = (self.block, self.fetch, self.shared.rs_snapshot);
        // SAFETY: the caller passes a slot of the table.
        self.unread.any(|place| unsafe {
            fetch::first_visible(
                fetch,
                Tid { block, offset: self.offsets[place] }.into(),
                snapshot,
                slot,
            )
        })
    }
}

#[cfg(not(feature = "pg18"))]
unsafe extern "C-unwind" fn next_block(scan: TableScanDesc, page: *mut TBMIterateResult) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        if !is_ours(scan) {
            return heap!(scan_bitmap_next_block)(scan, page);
        }
        (*scan.cast::<BitmapScan>()).turn_to(page);
        true
    })
}

#[cfg(not(feature = "pg18"))]
unsafe extern "C-unwind" fn next_row(
    scan: TableScanDesc,
    page: *mut TBMIterateResult,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        if is_ours(scan) {
            (*scan.cast::<BitmapScan>()).next_on_page(slot)
        } else {
            heap!(scan_bitmap_next_tuple)(scan, page, slot)
        }
    }
}

#[cfg(feature = "pg18")]
unsafe extern "C-unwind" fn next_row(
    scan: TableScanDesc,
    slot: *mut TupleTableSlot,
    recheck: *mut bool,
    lossy: *mut u64,
    exact: *mut u64,
) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        if !is_ours(scan) {
            return heap!(scan_bitmap_next_tuple)(scan, slot, recheck, lossy, exact);
        }
        let ours = &mut *scan.cast::<BitmapScan>();
        while !ours.next_on_page(slot) {
            crate::pg::check_for_interrupts();
            let mut page = TBMIterateResult::default();
            if !pg_sys::tbm_iterate(&raw mut ours.shared.st.rs_tbmiterator, &mut page) {
                return false;
            }
            *(if page.lossy { lossy } else { exact }) += 1;
            ours.recheck = page.recheck;
            ours.turn_to(&mut page);
        }
        *recheck = ours.recheck;
        true
    })
}

/// Adds what `fill` puts into a bitmap of the twin's own addresses, and returns its count.
///
/// # Safety
/// The bitmap is live.
pub unsafe fn add_twin_rows(
    bitmap: *mut TIDBitmap,
    fill: impl FnOnce(*mut TIDBitmap) -> i64,
) -> i64 {
    let mut offsets = [0; MAX_ROWS_PER_PAGE];
    // SAFETY: the caller's promise; the second bitmap is this function's own.
    unsafe {
        let twins =
            pg_sys::tbm_create((pg_sys::work_mem as usize * 1024) as _, std::ptr::null_mut());
        let count = fill(twins);
        compat::for_each_page(twins, |page| {
            let on_page = compat::page_offsets(page, &mut offsets);
            let mut rows: Vec<_> = offsets[..on_page]
                .iter()
                .map(|&offset| tid::in_twin(Tid { block: (*page).blockno, offset }))
                .collect();
            pg_sys::tbm_add_tuples(bitmap, rows.as_mut_ptr(), rows.len() as _, (*page).recheck);
        });
        pg_sys::tbm_free(twins);
        count
    }
}
