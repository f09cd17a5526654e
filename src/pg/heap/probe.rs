//! Looking for a key in a btree with one descent, without beginning a scan.
//!
//! It calls the functions that nbtree exports for `amcheck`, and takes no predicate lock.

use crate::pg::relation::Rel;
use crate::pg::tuple::View;
use crate::pg::value::Value;
use crate::pg::{Datum, compat};
use pgrx::pg_sys::{self, Buffer, OffsetNumber, Page, Relation, ffi::pg_guard_ffi_boundary};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

/// `BTScanInsertData`, whose layout is the same from 15 to 18. It ends in an item for each key column.
#[repr(C)]
struct Key {
    heap_key_space: bool,
    all_equal_image: bool,
    _options: [bool; 3],
    _heap_address: pg_sys::ItemPointer,
    length: c_int,
    columns: [pg_sys::ScanKeyData; 0],
}

/// The start of `BTPageOpaqueData`.
#[repr(C)]
struct Siblings {
    _left: pg_sys::BlockNumber,
    right: pg_sys::BlockNumber,
}

/// On every page but the rightmost: a bound below all entries of later pages.
const HIGH_KEY: OffsetNumber = 1;

unsafe extern "C-unwind" {
    fn _bt_mkscankey(index: Relation, tuple: pg_sys::IndexTuple) -> *mut Key;
    fn _bt_metaversion(index: Relation, heap_key_space: *mut bool, all_equal_image: *mut bool);
    fn _bt_compare(index: Relation, key: *mut Key, page: Page, item: OffsetNumber) -> i32;
    fn _bt_freestack(path: *mut c_void);
    fn _bt_unlockbuf(index: Relation, leaf: Buffer);
    fn ReleaseBuffer(buffer: Buffer);
    fn table_index_fetch_tuple_check(
        table: Relation,
        address: pg_sys::ItemPointer,
        snapshot: pg_sys::Snapshot,
        all_dead: *mut bool,
    ) -> bool;
    fn pfree(memory: *mut c_void);
}

enum Finding {
    Absent,
    /// The address in one of the entries that match.
    At(pg_sys::ItemPointerData),
    Unknown,
}

/// False only if the btree has no entry, live or dead, whose first columns have these values.
pub fn may_have(index: Rel, prefix: &[Value]) -> bool {
    descend(index, prefix, |finding| !matches!(finding, Finding::Absent))
}

/// Whether the view sees a row of the heap with these values, if one entry tells.
pub fn has(table: Rel, index: Rel, view: View, prefix: &[Value]) -> Option<bool> {
    descend(index, prefix, |finding| match finding {
        Finding::Absent => Some(false),
        // SAFETY: the address comes from the table's index, and the leaf's pin keeps vacuum from reusing it.
        Finding::At(mut address) => unsafe {
            table_index_fetch_tuple_check(table.raw(), &mut address, view.raw(), null_mut())
                .then_some(true)
        },
        Finding::Unknown => None,
    })
}

/// `judge` runs inside the guard, with the leaf pinned.
fn descend<T>(index: Rel, prefix: &[Value], judge: impl FnOnce(Finding) -> T + Copy) -> T {
    assert!(index.access_method() == pg_sys::BTREE_AM_OID);
    assert!(prefix.len() <= index.definition().indnkeyatts as usize);
    let index = index.raw();
    // SAFETY: the key has room for the prefix, and the leaf is locked while it is read. Nothing in the guard has a
    // destructor, and an abort frees the key and the leaf.
    unsafe {
        pg_guard_ffi_boundary(|| {
            let (mut heap_key_space, mut all_equal_image) = (false, false);
            _bt_metaversion(index, &mut heap_key_space, &mut all_equal_image);
            // That has cached the metapage, unless the index has no root yet.
            if (*index).rd_amcache.is_null() {
                return judge(Finding::Absent);
            }
            let key = _bt_mkscankey(index, null_mut());
            ((*key).heap_key_space, (*key).all_equal_image) = (heap_key_space, all_equal_image);
            (*key).length = prefix.len() as c_int;
            for (place, value) in prefix.iter().enumerate() {
                let column =
                    &mut *(&raw mut (*key).columns).cast::<pg_sys::ScanKeyData>().add(place);
                column.sk_argument = value.unwrap_or(Datum::null());
                if value.is_some() {
                    column.sk_flags &= !(pg_sys::SK_ISNULL as c_int);
                }
            }
            let mut leaf = pg_sys::InvalidBuffer as Buffer;
            _bt_freestack(compat::search_btree(index, key.cast(), &mut leaf));
            let verdict = if leaf == pg_sys::InvalidBuffer as Buffer {
                judge(Finding::Absent)
            } else {
                let finding = search_leaf(index, key, pg_sys::BufferGetPage(leaf));
                _bt_unlockbuf(index, leaf);
                let verdict = judge(finding);
                ReleaseBuffer(leaf);
                verdict
            };
            pfree(key.cast());
            verdict
        })
    }
}

/// `page` is the locked leaf where the first match would be, unless that is the first entry of a later one.
unsafe fn search_leaf(index: Relation, key: *mut Key, page: Page) -> Finding {
    /// `INDEX_ALT_TID_MASK`: on a leaf, an entry with a list of addresses.
    const HAS_LIST: u16 = 0x2000;
    // SAFETY: a btree's page has its siblings in its special space, and each item that is read is on it.
    unsafe {
        let header = page.cast::<pg_sys::PageHeaderData>();
        let is_rightmost = (*page.add((*header).pd_special.into()).cast::<Siblings>()).right == 0;
        let items = (&raw const (*header).pd_linp).cast::<pg_sys::ItemIdData>();
        let end =
            page.add((*header).pd_lower.into()).cast::<pg_sys::ItemIdData>().offset_from(items)
                as OffsetNumber
                + 1;
        let (mut low, mut high) = (HIGH_KEY + OffsetNumber::from(!is_rightmost), end);
        // Serial keys land behind the last entry.
        let mut middle = high - 1;
        while low < high {
            match _bt_compare(index, key, page, middle) {
                0 => {
                    let start = (*items.add(usize::from(middle) - 1)).lp_off() as usize;
                    let entry = &*page.add(start).cast::<pg_sys::IndexTupleData>();
                    return if entry.t_info & HAS_LIST == 0 {
                        Finding::At(entry.t_tid)
                    } else {
                        Finding::Unknown
                    };
                }
                1.. => low = middle + 1,
                _ => high = middle,
            }
            middle = low.midpoint(high);
        }
        let may_follow =
            low == end && !is_rightmost && _bt_compare(index, key, page, HIGH_KEY) >= 0;
        if may_follow { Finding::Unknown } else { Finding::Absent }
    }
}
