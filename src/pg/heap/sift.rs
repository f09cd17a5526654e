//! Picking a few rows out of a block by their bytes, which is cheaper than a scan's asking which are visible.

use super::prefetch::{addresses_of, prefetch};
use crate::pg::relation::Rel;
use crate::pg::tuple::{OwnedSlot, Slot, Tid, View};
use pgrx::pg_sys::{self, HeapTupleData};
use std::ops::Range;

/// Takes the next of the blocks, and visits the rows that an MVCC view sees, if the bytes of their columns are
/// wanted. It takes no predicate lock.
pub fn sift(
    table: Rel,
    blocks: &mut Range<u32>,
    view: View,
    is_wanted: impl Fn(&[u8]) -> bool,
    mut visit: impl FnMut(Slot),
) {
    let Some(block) = blocks.next() else { return };
    prefetch(blocks.clone().next().map_or(0..0, |next| addresses_of(table, next)));
    // SAFETY: the page is locked while its items and their visibility are read, and pinned while its rows are in use.
    // After an error, the rollback lets go of both.
    unsafe {
        let buffer = pg_sys::ReadBuffer(table.raw(), block);
        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as _);
        let page = pg_sys::BufferGetPage(buffer);
        let items = (&raw const (*page.cast::<pg_sys::PageHeaderData>()).pd_linp).cast();
        let items: &[pg_sys::ItemIdData] =
            std::slice::from_raw_parts(items, pg_sys::PageGetMaxOffsetNumber(page).into());
        let mut rows = Vec::new();
        for (item, offset) in items.iter().zip(1..) {
            if item.lp_flags() != pg_sys::LP_NORMAL {
                continue;
            }
            let header = page.add(item.lp_off() as usize).cast::<pg_sys::HeapTupleHeaderData>();
            let bytes = std::slice::from_raw_parts(header.cast(), item.lp_len() as usize);
            if is_wanted(&bytes[(*header).t_hoff.into()..]) {
                rows.push(HeapTupleData {
                    t_len: item.lp_len(),
                    t_self: Tid { block, offset }.into(),
                    t_tableOid: table.oid(),
                    t_data: header,
                });
            }
        }
        rows.retain_mut(|row| pg_sys::HeapTupleSatisfiesVisibility(row, view.raw(), buffer));
        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as _);
        if !rows.is_empty() {
            let slot = OwnedSlot::new(table);
            for row in &mut rows {
                pg_sys::ExecStoreBufferHeapTuple(row, slot.raw(), buffer);
                visit(*slot);
            }
        }
        pg_sys::ReleaseBuffer(buffer);
    }
}
