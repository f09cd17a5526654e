//! Fetching a row by its address, from main or from the twin.

use super::hidden::{Hider, Pace};
use super::patch::heap;
use super::table::{self, Table};
use super::tid::{self, Address};
use crate::branch::storage::{self, Storage, Store, TAG_BYTES, TAG_COLUMNS};
use crate::pg::tuple::{OwnedSlot, Slot, View};
use crate::pg::{boundary, memory};
use pgrx::pg_sys::{self, IndexFetchTableData, ItemPointer, Relation, Snapshot, TupleTableSlot};
use std::ptr::null_mut;

pub fn wrap(heap: pg_sys::TableAmRoutine) -> pg_sys::TableAmRoutine {
    pg_sys::TableAmRoutine {
        index_fetch_begin: Some(begin),
        index_fetch_reset: Some(reset),
        index_fetch_end: Some(end),
        index_fetch_tuple: Some(through_index),
        tuple_fetch_row_version: Some(row_version),
        tuple_satisfies_snapshot: Some(satisfies),
        ..heap
    }
}

/// Where heap keeps a buffer's number. It tells a fetch of ours from one that began before the table was patched.
const OURS: i32 = i32::MIN;

#[repr(C)]
struct Fetch {
    shared: IndexFetchTableData,
    marker: i32,
    table: &'static Table,
    context: pg_sys::MemoryContext,
    main: *mut IndexFetchTableData,
    twin: Option<(*mut IndexFetchTableData, OwnedSlot)>,
    hider: Hider,
    /// Since the scan last started over.
    has_shown_mains_row: bool,
}

/// # Safety
/// The fetch is live.
pub unsafe fn has_shown_mains_row(fetch: *mut IndexFetchTableData) -> bool {
    // SAFETY: the caller's promise.
    unsafe { ours(fetch) }.is_some_and(|fetch| fetch.has_shown_mains_row)
}

unsafe fn ours<'a>(fetch: *mut IndexFetchTableData) -> Option<&'a mut Fetch> {
    let fetch = fetch.cast::<Fetch>();
    // SAFETY: heap's own struct is long enough to have the marker's place.
    unsafe { ((&raw const (*fetch).marker).read() == OURS).then(|| &mut *fetch) }
}

pub unsafe extern "C-unwind" fn begin(relation: Relation) -> *mut IndexFetchTableData {
    // SAFETY: Postgres passes an open relation.
    boundary(|| unsafe {
        let (table, main, context) =
            (table::of(relation), heap!(index_fetch_begin)(relation), pg_sys::CurrentMemoryContext);
        let shared = IndexFetchTableData { rel: relation };
        memory::boxed(Fetch {
            shared,
            marker: OURS,
            table,
            context,
            main,
            twin: None,
            hider: Hider::new(table, Pace::INDEX_SCAN),
            has_shown_mains_row: false,
        })
        .cast()
    })
}

unsafe extern "C-unwind" fn reset(fetch: *mut IndexFetchTableData) {
    // SAFETY: Postgres passes a fetch that one of the two `begin`s made.
    unsafe {
        let Some(fetch) = ours(fetch) else { return heap!(index_fetch_reset)(fetch) };
        fetch.has_shown_mains_row = false;
        heap!(index_fetch_reset)(fetch.main);
        fetch.twin.iter().for_each(|&(twin, _)| heap!(index_fetch_reset)(twin));
    }
}

pub unsafe extern "C-unwind" fn end(fetch: *mut IndexFetchTableData) {
    // SAFETY: as in `reset`, and it is not used again.
    boundary(|| unsafe {
        let Some(fetch) = ours(fetch) else { return heap!(index_fetch_end)(fetch) };
        heap!(index_fetch_end)(fetch.main);
        fetch.twin.iter().for_each(|&(twin, _)| heap!(index_fetch_end)(twin));
        std::ptr::drop_in_place(fetch);
        pg_sys::pfree(std::ptr::from_mut(fetch).cast());
    })
}

/// `all_dead` stays heap's verdict: a row that is only hidden must keep its entries in main's indexes.
pub unsafe extern "C-unwind" fn through_index(
    fetch: *mut IndexFetchTableData,
    pointer: ItemPointer,
    snapshot: Snapshot,
    slot: *mut TupleTableSlot,
    again: *mut bool,
    all_dead: *mut bool,
) -> bool {
    // SAFETY: Postgres passes what heap's method takes; a twin's address comes only from a table with storage.
    boundary(|| unsafe {
        let Some(fetch) = ours(fetch) else {
            return heap!(index_fetch_tuple)(fetch, pointer, snapshot, slot, again, all_dead);
        };
        let view = View::from_raw(snapshot);
        match Address::from(*pointer) {
            Address::Twin(tid) => {
                let storage = fetch.table.attached();
                let (twin, stored) = fetch.twin.get_or_insert_with(|| {
                    memory::within(fetch.context, || {
                        (
                            heap!(index_fetch_begin)(storage.heap(Store::Twin).table.raw()),
                            storage.slot(Store::Twin),
                        )
                    })
                });
                let mut tid = tid.into();
                let found = loop {
                    let found = heap!(index_fetch_tuple)(
                        *twin,
                        &mut tid,
                        snapshot,
                        stored.raw(),
                        again,
                        all_dead,
                    );
                    // A dirty snapshot sees both an anchor and the row that is replacing it.
                    if !found || is_branch_row(fetch.table, **stored) || !*again {
                        break found && is_branch_row(fetch.table, **stored);
                    }
                };
                *pointer = tid::in_twin(tid);
                if found {
                    show(storage, **stored, slot);
                }
                found
            }
            Address::Main(tid) => {
                *pointer = tid.into();
                let Some(storage) = fetch.table.overlay_for(view) else {
                    return heap!(index_fetch_tuple)(
                        fetch.main, pointer, snapshot, slot, again, all_dead,
                    );
                };
                // A branch never sees main's uncommitted rows, and never waits for them.
                let is_dirty = (*snapshot).snapshot_type == pg_sys::SnapshotType::SNAPSHOT_DIRTY;
                if is_dirty {
                    ((*snapshot).xmin, (*snapshot).xmax, (*snapshot).speculativeToken) =
                        (0.into(), 0.into(), 0);
                }
                let on_main = if is_dirty { View::now() } else { view };
                let shows = heap!(index_fetch_tuple)(
                    fetch.main,
                    pointer,
                    on_main.raw(),
                    slot,
                    again,
                    all_dead,
                ) && !fetch.hider.hides(storage, Slot::from_raw(slot), view);
                fetch.has_shown_mains_row |= shows;
                shows
            }
        }
    })
}

/// The twin's indexes that are not btrees mix all branches, and the one on the key has the anchors.
#[inline]
pub fn is_branch_row(table: &Table, stored: Slot) -> bool {
    !storage::is_anchor(stored) && storage::content_of(stored) == table.content
}

unsafe extern "C-unwind" fn row_version(
    relation: Relation,
    pointer: ItemPointer,
    snapshot: Snapshot,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: Postgres passes what heap's method takes.
    boundary(|| unsafe {
        let (table, view) = (table::of(relation), View::from_raw(snapshot));
        match Address::from(*pointer) {
            Address::Twin(tid) => {
                let storage = table.attached();
                let stored = storage.slot(Store::Twin);
                let found = pg_sys::table_tuple_fetch_row_version(
                    storage.heap(Store::Twin).table.raw(),
                    &mut tid.into(),
                    snapshot,
                    stored.raw(),
                );
                let found = found && is_branch_row(table, *stored);
                if found {
                    show(storage, *stored, slot);
                }
                found
            }
            Address::Main(tid) => {
                heap!(tuple_fetch_row_version)(relation, &mut tid.into(), snapshot, slot)
                    && !table.overlay_for(view).is_some_and(|storage| {
                        Hider::new(table, Pace::ONE_ROW).hides(storage, Slot::from_raw(slot), view)
                    })
            }
        }
    })
}

unsafe extern "C-unwind" fn satisfies(
    relation: Relation,
    slot: *mut TupleTableSlot,
    snapshot: Snapshot,
) -> bool {
    // SAFETY: Postgres passes a slot that holds a row of the relation.
    boundary(|| unsafe {
        let again = OwnedSlot::new(*table::of(relation).rel);
        pg_sys::table_tuple_fetch_row_version(
            relation,
            &raw mut (*slot).tts_tid,
            snapshot,
            again.raw(),
        )
    })
}

/// Puts a row of the twin into a slot of the table, with the twin row's own header.
///
/// # Safety
/// `stored` holds a row of this storage's twin, and `slot` has the table's row type.
pub unsafe fn show(storage: &Storage, stored: Slot, slot: *mut TupleTableSlot) {
    // SAFETY: the caller's promise. A heap's slot takes over a tuple in its own memory context.
    unsafe {
        let source = (*stored.raw().cast::<pg_sys::HeapTupleTableSlot>()).tuple;
        (*(*slot).tts_ops).clear.expect("a slot can be cleared")(slot);
        let tuple = memory::within((*slot).tts_mcxt, || {
            without_tag(storage, source)
                .unwrap_or_else(|| crate::pg::tuple::form(*storage.table, &storage.unpack(stored)))
        });
        adopt_header(tuple, source, storage.table.oid());
        let address = (*tuple).t_self;
        if (*slot).tts_ops == &raw const pg_sys::TTSOpsBufferHeapTuple {
            (*slot.cast::<pg_sys::HeapTupleTableSlot>()).tuple = tuple;
            (*slot).tts_flags = (*slot).tts_flags & !(pg_sys::TTS_FLAG_EMPTY as u16)
                | pg_sys::TTS_FLAG_SHOULDFREE as u16;
        } else {
            pg_sys::ExecForceStoreHeapTuple(tuple, slot, true);
        }
        ((*slot).tts_tid, (*slot).tts_tableOid) = (address, storage.table.oid());
    }
}

/// The usual row is the table's own bytes behind a tag of fixed size, so one copy makes it.
unsafe fn without_tag(storage: &Storage, source: pg_sys::HeapTuple) -> Option<pg_sys::HeapTuple> {
    // SAFETY: the source is a live tuple, and the new one has room for its header and the bytes after the tag.
    unsafe {
        let (header, width) = ((*source).t_data, storage.layout.width);
        let columns = usize::from((*header).t_infomask2 & pg_sys::HEAP_NATTS_MASK as u16);
        if !storage.layout.mirrors_table || columns != width + TAG_COLUMNS {
            return None;
        }
        let has_nulls = (*header).t_infomask & pg_sys::HEAP_HASNULL as u16 != 0;
        let fixed = std::mem::offset_of!(pg_sys::HeapTupleHeaderData, t_bits);
        let (start, skipped) = (
            (fixed + usize::from(has_nulls) * width.div_ceil(8)).next_multiple_of(8),
            usize::from((*header).t_hoff) + TAG_BYTES,
        );
        let length = (*source).t_len as usize - skipped;
        let tuple = palloc(size_of::<pg_sys::HeapTupleData>() + start + length)
            .cast::<pg_sys::HeapTupleData>();
        let bytes = tuple.add(1).cast::<u8>();
        bytes.copy_from_nonoverlapping(header.cast(), fixed);
        bytes.add(fixed).write_bytes(0, start - fixed);
        bytes.add(start).copy_from_nonoverlapping(header.cast::<u8>().add(skipped), length);
        for position in (0..width).filter(|_| has_nulls) {
            let place = position + TAG_COLUMNS;
            *bytes.add(fixed + position / 8) |=
                (*header.cast::<u8>().add(fixed + place / 8) >> (place % 8) & 1) << (position % 8);
        }
        tuple.write(pg_sys::HeapTupleData {
            t_len: (start + length) as u32,
            t_data: bytes.cast(),
            ..*source
        });
        ((*(*tuple).t_data).t_infomask2, (*(*tuple).t_data).t_hoff) = (width as u16, start as u8);
        Some(tuple)
    }
}

// Unguarded, as it runs for each row.
unsafe extern "C-unwind" {
    fn palloc(size: usize) -> *mut std::ffi::c_void;
}

/// # Safety
/// Both tuples are live, and `twin` is in the twin.
pub unsafe fn adopt_header(tuple: pg_sys::HeapTuple, twin: pg_sys::HeapTuple, table: pg_sys::Oid) {
    const TRANSACTION_BITS: u16 = pg_sys::HEAP_XACT_MASK as u16;
    // SAFETY: the caller's promise.
    unsafe {
        let (to, from) = (&mut *(*tuple).t_data, &*(*twin).t_data);
        to.t_choice = from.t_choice;
        to.t_infomask = to.t_infomask & !TRANSACTION_BITS | from.t_infomask & TRANSACTION_BITS;
        ((*tuple).t_self, (*tuple).t_tableOid) = (tid::in_twin((*twin).t_self), table);
    }
}

/// Fetches outside any index scan.
///
/// # Safety
/// As for `through_index`.
pub unsafe fn first_visible(
    fetch: *mut IndexFetchTableData,
    mut pointer: pg_sys::ItemPointerData,
    snapshot: Snapshot,
    slot: *mut TupleTableSlot,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe { through_index(fetch, &mut pointer, snapshot, slot, &mut false, null_mut()) }
}
