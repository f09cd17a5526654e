//! Reading the keys of a branch's shadows into memory, a few at a time.

use super::keys::Keys;
use super::{Pace, is_shadow, stores_with};
use crate::branch::overlay::contents::Contents;
use crate::branch::record::Content;
use crate::branch::storage::{Storage, Store};
use crate::branch::touched::Touches;
use crate::pg::tuple::View;
use arrayvec::ArrayVec;
use pgrx::pg_sys::ScanDirection::ForwardScanDirection;

pub enum Progress {
    Partial,
    /// All but the twin, which is best read whole.
    UpToTwin,
    Complete,
}

/// Owns no Rust memory.
pub struct Loader {
    content: Content,
    pub view: View,
    /// The last is being read.
    stores: ArrayVec<Store, 2>,
    rows: Option<Contents>,
    count: usize,
    enough_for_whole: usize,
}

impl Loader {
    pub fn new(content: Content, view: View, touches: Touches) -> Self {
        let stores = stores_with(touches).collect();
        Self { content, view, stores, rows: None, count: 0, enough_for_whole: 0 }
    }

    /// Reads as many rows as one probe pays for.
    ///
    /// # Safety
    /// As for [`Contents::step`].
    pub unsafe fn read(&mut self, storage: &Storage, keys: &mut Keys, pace: Pace) -> Progress {
        let mut allowed = pace.shadows_per_probe;
        while let Some(&store) = self.stores.last() {
            let whole = self.turns_to_whole(storage, store);
            if whole && pace.passes_twin && matches!(store, Store::Twin) {
                return Progress::UpToTwin;
            }
            if whole || self.rows.is_none() {
                self.rows = Some(Contents::new(storage, store, self.view, self.content, whole));
            }
            let rows = self.rows.as_mut().expect("a way to read the store");
            // SAFETY: the caller's promise.
            while let Some(row) = unsafe { rows.step(ForwardScanDirection) } {
                if is_shadow(store, row) {
                    keys.add(row, &storage.layout.stored_key);
                }
                (self.count, allowed) = (self.count + 1, allowed - 1);
                if allowed == 0 {
                    return Progress::Partial;
                }
            }
            self.stores.pop();
            (self.rows, self.enough_for_whole) = (None, 0);
        }
        Progress::Complete
    }

    /// It starts over on the whole heap once the branch has proved to be a large part of it.
    fn turns_to_whole(&mut self, storage: &Storage, store: Store) -> bool {
        if self.count < self.enough_for_whole {
            return false;
        }
        let enough = Contents::enough_for_whole(storage, store, self.count);
        let whole = self.count >= enough;
        self.enough_for_whole = if whole { usize::MAX } else { enough };
        whole
    }
}
