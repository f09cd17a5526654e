//! An index scan that merges main's index with the branch's rows, in the index's own order.

mod interleave;
mod start;

use super::bitmap;
use super::listed::Listed;
use super::patch::original_methods;
use super::table::{self, Index, Table};
use crate::branch::storage::Storage;
use crate::pg::{boundary, memory};
use pgrx::pg_sys::{
    self, IndexAmRoutine, IndexScanDesc, IndexTuple, Relation, ScanDirection, ScanKey,
};
use std::ffi::c_int;
use std::ptr::null_mut;

pub fn wrap(original: IndexAmRoutine) -> IndexAmRoutine {
    IndexAmRoutine {
        ambeginscan: Some(begin),
        amrescan: Some(rescan),
        amendscan: Some(end),
        amgettuple: original.amgettuple.and(Some(next)),
        amgetbitmap: original.amgetbitmap.and(Some(fill_bitmap)),
        ammarkpos: original.ammarkpos.and(Some(mark)),
        amrestrpos: original.amrestrpos.and(Some(restore)),
        ..original
    }
}

/// One of the method's own functions, to call without a guard.
macro_rules! original {
    ($scan:expr, $method:ident) => {
        original_methods((*$scan).indexRelation).$method.expect("a method that the index has")
    };
}

/// The next row of one side, as its scan returned it.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub tid: pg_sys::ItemPointerData,
    pub recheck: bool,
    pub index_tuple: IndexTuple,
    pub heap_tuple: pg_sys::HeapTuple,
}

#[derive(Clone, Copy, Default)]
enum Position {
    #[default]
    Behind,
    At(Head),
    Done,
}

enum BranchRows {
    None,
    Twin(IndexScanDesc),
    Listed(*mut Listed),
}

/// Its `opaque` points to itself, which tells it from a scan that began before the index was patched.
#[repr(C)]
struct Merged {
    shared: pg_sys::IndexScanDescData,
    table: &'static Table,
    index: &'static Index,
    methods: &'static IndexAmRoutine,
    context: pg_sys::MemoryContext,
    main: IndexScanDesc,
    branch: BranchRows,
    /// The storage whose side of the scan has yet to start. In a lookup by key it may never: if main's row is not
    /// hidden, the branch has none.
    unstarted: Option<&'static Storage>,
    twin_keys: ScanKey,
    /// Rows from the two sides must interleave.
    ordered: bool,
    direction: ScanDirection::Type,
    positions: [Position; 2],
    marked: [Position; 2],
    /// The side whose scan is still on the row that was returned last.
    last: Option<usize>,
    /// Index tuples of its own: two marked, two restored, one returned.
    copies: [IndexTuple; 5],
}

unsafe fn ours<'a>(scan: IndexScanDesc) -> Option<&'a mut Merged> {
    // SAFETY: the caller passes a live scan.
    unsafe { ((*scan).opaque == scan.cast()).then(|| &mut *scan.cast()) }
}

unsafe extern "C-unwind" fn begin(relation: Relation, keys: c_int, orders: c_int) -> IndexScanDesc {
    // SAFETY: Postgres passes a patched index. The scan grows in place, so that Postgres can free it as its own.
    boundary(|| unsafe {
        let (table, methods) = (
            table::find((*(*relation).rd_index).indrelid).expect("a patched table"),
            original_methods(relation),
        );
        let main = methods.ambeginscan.expect("an index can be scanned")(relation, keys, orders);
        let scan = pg_sys::repalloc(
            pg_sys::RelationGetIndexScan(relation, keys, orders).cast(),
            size_of::<Merged>(),
        )
        .cast::<Merged>();
        scan.write(Merged {
            shared: pg_sys::IndexScanDescData {
                opaque: scan.cast(),
                xs_itupdesc: (*relation).rd_att,
                ..scan.cast::<pg_sys::IndexScanDescData>().read()
            },
            table,
            index: table.index((*relation).rd_id),
            methods,
            context: pg_sys::CurrentMemoryContext,
            main,
            branch: BranchRows::None,
            unstarted: None,
            twin_keys: null_mut(),
            ordered: false,
            direction: ScanDirection::NoMovementScanDirection,
            positions: Default::default(),
            marked: Default::default(),
            last: None,
            copies: [null_mut(); 5],
        });
        scan.cast()
    })
}

unsafe extern "C-unwind" fn rescan(
    scan: IndexScanDesc,
    keys: ScanKey,
    key_count: c_int,
    orders: ScanKey,
    order_count: c_int,
) {
    // SAFETY: Postgres passes what the index's method takes.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else {
            return original!(scan, amrescan)(scan, keys, key_count, orders, order_count);
        };
        for (given, own, count) in [
            (keys, (*scan).keyData, (*scan).numberOfKeys),
            (orders, (*scan).orderByData, (*scan).numberOfOrderBys),
        ] {
            if !given.is_null() && count > 0 {
                own.copy_from(given, count as usize);
            }
        }
        memory::within(merged.context, || merged.restart());
    })
}

unsafe extern "C-unwind" fn end(scan: IndexScanDesc) {
    // SAFETY: Postgres passes a live scan, and frees it next.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else { return original!(scan, amendscan)(scan) };
        let twin = match merged.branch {
            BranchRows::Twin(twin) => Some(twin),
            BranchRows::Listed(listed) => return_memory(listed),
            BranchRows::None => None,
        };
        for inner in [Some(merged.main), twin].into_iter().flatten() {
            original!(scan, amendscan)(inner);
            pg_sys::IndexScanEnd(inner);
        }
        let owned = merged
            .copies
            .iter()
            .map(|copy| copy.cast())
            .chain([merged.twin_keys.cast::<std::ffi::c_void>()]);
        owned.filter(|memory| !memory.is_null()).for_each(|memory| pg_sys::pfree(memory));
    })
}

unsafe fn return_memory(listed: *mut Listed) -> Option<IndexScanDesc> {
    // SAFETY: the caller passes a live list.
    unsafe { (*listed).release() };
    None
}

unsafe extern "C-unwind" fn next(scan: IndexScanDesc, direction: ScanDirection::Type) -> bool {
    // SAFETY: Postgres passes a live scan.
    unsafe {
        match ours(scan) {
            Some(merged) => boundary(|| merged.next(direction)),
            None => original!(scan, amgettuple)(scan, direction),
        }
    }
}

unsafe extern "C-unwind" fn fill_bitmap(
    scan: IndexScanDesc,
    bitmap: *mut pg_sys::TIDBitmap,
) -> i64 {
    // SAFETY: Postgres passes what the index's method takes.
    boundary(|| unsafe {
        let fill = original!(scan, amgetbitmap);
        let Some(merged) = ours(scan) else { return fill(scan, bitmap) };
        fill(merged.main, bitmap)
            + match merged.branch {
                BranchRows::None => 0,
                BranchRows::Twin(twin) => bitmap::add_twin_rows(bitmap, |twins| fill(twin, twins)),
                BranchRows::Listed(listed) => (*listed).add_to(bitmap),
            }
    })
}

unsafe extern "C-unwind" fn mark(scan: IndexScanDesc) {
    // SAFETY: Postgres passes a live scan.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else { return original!(scan, ammarkpos)(scan) };
        merged.start_branch_side();
        merged.marked = merged.copied(merged.positions, 0);
        merged.on_unfinished_sides(original!(scan, ammarkpos), Listed::mark);
    })
}

unsafe extern "C-unwind" fn restore(scan: IndexScanDesc) {
    // SAFETY: Postgres passes a live scan that it has marked.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else { return original!(scan, amrestrpos)(scan) };
        (merged.positions, merged.last) = (merged.copied(merged.marked, 2), None);
        merged.on_unfinished_sides(original!(scan, amrestrpos), Listed::restore);
    })
}
