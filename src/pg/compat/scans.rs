//! Index and bitmap scans.

use crate::pg::backend::Local;
use pgrx::pg_sys;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// # Safety
/// As for `index_beginscan`.
pub unsafe fn begin_index_scan(
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    snapshot: pg_sys::Snapshot,
    keys: usize,
    orders: usize,
) -> pg_sys::IndexScanDesc {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        return pg_sys::index_beginscan(table, index, snapshot, keys as c_int, orders as c_int);
        #[cfg(feature = "pg18")]
        return pg_sys::index_beginscan(
            table,
            index,
            snapshot,
            null_mut(),
            keys as c_int,
            orders as c_int,
        );
    }
}

/// Gives a scan that an access method began directly what `index_beginscan` would have.
///
/// # Safety
/// Both scans are live.
pub unsafe fn inherit_scan(inner: pg_sys::IndexScanDesc, outer: pg_sys::IndexScanDesc) {
    // SAFETY: the caller's promise.
    unsafe {
        (*inner).xs_snapshot = (*outer).xs_snapshot;
        (*inner).xs_temp_snap = false;
        (*inner).parallel_scan = null_mut();
        #[cfg(feature = "pg18")]
        {
            (*inner).instrument = (*outer).instrument;
        }
    }
}

/// Keeps a bitmap scan from judging a block by its number: prefetching it, or trusting the visibility map.
pub fn fetch_every_block(scan: &mut pg_sys::BitmapHeapScanState) {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    {
        scan.can_skip_fetch = false;
    }
    #[cfg(not(feature = "pg18"))]
    {
        scan.prefetch_maximum = 0;
    }
    #[cfg(feature = "pg18")]
    let _ = scan;
}

static PREFETCH: Local<Cell<c_int>> = Local::cell(0);

/// [`fetch_every_block`] for the scans that EvalPlanQual makes later, until [`allow_prefetch`].
pub fn forbid_prefetch() {
    if !cfg!(feature = "pg18") {
        // SAFETY: sets the variable of a setting that has no assign hook.
        PREFETCH.set(
            unsafe { (&raw mut pg_sys::effective_io_concurrency).replace(0) }.max(PREFETCH.get()),
        );
    }
}

pub fn allow_prefetch() {
    // SAFETY: as in `forbid_prefetch`.
    unsafe {
        pg_sys::effective_io_concurrency = pg_sys::effective_io_concurrency.max(PREFETCH.replace(0))
    };
}

pub const MAX_ROWS_PER_PAGE: usize = (pg_sys::BLCKSZ as usize - 24) / 28;

/// Copies a bitmap page's offsets, all possible ones if it is lossy, and returns how many there are.
///
/// # Safety
/// `page` is the current result of a live iterator.
pub unsafe fn page_offsets(
    page: *mut pg_sys::TBMIterateResult,
    offsets: &mut [u16; MAX_ROWS_PER_PAGE],
) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        if let Ok(count) = usize::try_from((*page).ntuples) {
            offsets[..count].copy_from_slice((*page).offsets.as_slice(count));
            return count;
        }
        #[cfg(feature = "pg18")]
        if !(*page).lossy {
            return pg_sys::tbm_extract_page_tuple(
                page,
                offsets.as_mut_ptr(),
                MAX_ROWS_PER_PAGE as u32,
            ) as usize;
        }
    }
    *offsets = std::array::from_fn(|place| place as u16 + 1);
    MAX_ROWS_PER_PAGE
}

/// # Safety
/// The bitmap is live, and private to this backend.
pub unsafe fn for_each_page(
    bitmap: *mut pg_sys::TIDBitmap,
    mut visit: impl FnMut(*mut pg_sys::TBMIterateResult),
) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        {
            let pages = pg_sys::tbm_begin_iterate(bitmap);
            while let Some(page) = pg_sys::tbm_iterate(pages).as_mut() {
                visit(page);
            }
            pg_sys::tbm_end_iterate(pages);
        }
        #[cfg(feature = "pg18")]
        {
            let (pages, mut page) = (pg_sys::tbm_begin_private_iterate(bitmap), Default::default());
            while pg_sys::tbm_private_iterate(pages, &mut page) {
                visit(&mut page);
            }
            pg_sys::tbm_end_private_iterate(pages);
        }
    }
}

/// Descends to a leaf and locks it for reading, unless the btree is empty. Returns the path.
///
/// # Safety
/// `key` is an insertion scan key for the open btree.
pub unsafe fn search_btree(
    index: pg_sys::Relation,
    key: *mut c_void,
    leaf: *mut pg_sys::Buffer,
) -> *mut c_void {
    unsafe extern "C-unwind" {
        fn _bt_search(
            index: pg_sys::Relation,
            #[cfg(not(feature = "pg15"))] table_for_writes: pg_sys::Relation,
            key: *mut c_void,
            leaf: *mut pg_sys::Buffer,
            access: c_int,
            #[cfg(any(feature = "pg15", feature = "pg16"))] snapshot: pg_sys::Snapshot,
        ) -> *mut c_void;
    }
    // SAFETY: the caller's promise.
    unsafe {
        _bt_search(
            index,
            #[cfg(not(feature = "pg15"))]
            null_mut(),
            key,
            leaf,
            pg_sys::BUFFER_LOCK_SHARE as c_int,
            #[cfg(any(feature = "pg15", feature = "pg16"))]
            null_mut(),
        )
    }
}
