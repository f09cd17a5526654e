//! The address of a row in a branch, which says whether the row is main's or the twin's.

use crate::pg::tuple::Tid;
use pgrx::pg_sys::ItemPointerData;

const TWIN: u32 = 1 << 31;
/// On a row of main's in an index-only scan. It puts the block past the end of the visibility map, so that the
/// executor fetches the row and its shadow is looked for.
const UNMAPPED: u32 = 1 << 30;
pub const MAX_BLOCKS: u32 = UNMAPPED;

#[derive(Clone, Copy, PartialEq)]
pub enum Address {
    Main(Tid),
    Twin(Tid),
}

impl From<ItemPointerData> for Address {
    #[inline]
    fn from(pointer: ItemPointerData) -> Self {
        let tagged = Tid::from(pointer);
        let tid = Tid { block: tagged.block & !(TWIN | UNMAPPED), ..tagged };
        if tagged.block & TWIN == 0 { Self::Main(tid) } else { Self::Twin(tid) }
    }
}

/// Leaves alone the mark of a row that moved to another partition, whose block has every bit set.
#[inline]
pub fn in_twin(tid: impl Into<Tid>) -> ItemPointerData {
    let tid = tid.into();
    Tid { block: tid.block | TWIN, ..tid }.into()
}

#[inline]
pub fn unmapped(pointer: ItemPointerData) -> ItemPointerData {
    let tid = Tid::from(pointer);
    Tid { block: tid.block | UNMAPPED, ..tid }.into()
}
