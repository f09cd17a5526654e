//! Reading all that one branch has in a store, in no particular order.

use super::{CONTENT, Storage, Store};
use crate::branch::record::Content;
use crate::pg::backend;
use crate::pg::heap::{Scan, WholeScan};
use crate::pg::tuple::{Slot, View};
use pgrx::pg_sys::ScanDirection;

/// From this many of the branch's rows for each block, reading the whole heap is quicker than the index.
const ROWS_PER_BLOCK: usize = 8;

/// Owns no Rust memory.
pub enum Contents {
    ByIndex(Scan),
    Whole(WholeScan, Content),
}

impl Contents {
    pub fn new(storage: &Storage, store: Store, view: View, content: Content, whole: bool) -> Self {
        match whole {
            true => Self::Whole(WholeScan::new(*storage.heap(store).table, view), content),
            false => Self::ByIndex(storage.all(store, view, content)),
        }
    }

    /// How many rows a branch must have there for `whole` to pay.
    /// `None` under SERIALIZABLE, where reading the whole heap would conflict with every other branch.
    pub fn enough_for_whole(storage: &Storage, store: Store) -> Option<usize> {
        (!backend::is_serializable())
            .then(|| (storage.heap(store).table.blocks() as usize + 16) * ROWS_PER_BLOCK)
    }

    #[inline]
    pub fn step(&mut self, direction: ScanDirection::Type) -> Option<Slot> {
        match self {
            Self::ByIndex(scan) => scan.step(direction),
            Self::Whole(scan, content) => std::iter::from_fn(|| scan.step(direction))
                .find(|row| row.read::<i64>(CONTENT) == content.0),
        }
    }
}
