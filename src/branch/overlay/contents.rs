//! Reading all that one branch has in a store, in no particular order.

use crate::branch::record::Content;
use crate::branch::storage::{self, Storage, Store};
use crate::pg::backend;
use crate::pg::heap::{Scan, WholeScan};
use crate::pg::tuple::{Slot, View};
use pgrx::pg_sys::ScanDirection;

/// From this many of the branch's rows for each block, reading the whole heap is quicker than the index.
const ROWS_PER_BLOCK: usize = 8;
/// With fewer rows, it is not worth asking for the heap's size.
const FEWEST_FOR_WHOLE: usize = 128;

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

    /// How many rows a branch must have there for `whole` to pay; or some fewer, if still more than `known`.
    pub fn enough_for_whole(storage: &Storage, store: Store, known: usize) -> usize {
        match known {
            // Reading the whole heap would conflict with every other branch.
            _ if backend::is_serializable() => usize::MAX,
            ..FEWEST_FOR_WHOLE => FEWEST_FOR_WHOLE,
            _ => FEWEST_FOR_WHOLE + storage.heap(store).table.blocks() as usize * ROWS_PER_BLOCK,
        }
    }

    /// # Safety
    /// As for [`WholeScan::step_unguarded`].
    #[inline]
    pub unsafe fn step(&mut self, direction: ScanDirection::Type) -> Option<Slot> {
        match self {
            Self::ByIndex(scan) => scan.step(direction),
            // SAFETY: the caller's promise.
            Self::Whole(scan, content) => {
                std::iter::from_fn(|| unsafe { scan.step_unguarded(direction) })
                    .find(|&row| storage::content_of(row) == *content)
            }
        }
    }
}
