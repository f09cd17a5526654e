//! The address of a row in a branch, which says whether the row is main's or the twin's.

use crate::pg::tuple::Tid;
use crate::pg::{Code, Error, Oid, catalog};
use pgrx::pg_sys::ItemPointerData;

const TWIN: u32 = 1 << 31;
/// On a row of main's in an index-only scan. It puts the block past the end of the visibility map, so that the
/// executor fetches the row and its shadow is looked for.
const UNMAPPED: u32 = 1 << 30;

/// A row in a later block would be taken for one in an earlier block.
#[inline]
pub fn refuse_if_too_large(table: Oid, blocks: u32) {
    if blocks > UNMAPPED {
        let name = catalog::relation_name(table);
        let message =
            format!("table_too_large: {name} has more than 8 TB, the most that a branch can cover");
        Error::new(Code::LIMIT, message)
            .hint("Partition the table: the limit is for each partition.")
            .raise();
    }
}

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
