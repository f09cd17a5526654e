//! Reading the keys of a branch's shadows into memory, a few at a time.

use super::keys::Keys;
use super::{is_shadow, stores_with};
use crate::branch::overlay::contents::Contents;
use crate::branch::record::Content;
use crate::branch::storage::{Storage, Store};
use crate::branch::touched::Touches;
use crate::pg::tuple::View;
use arrayvec::ArrayVec;
use pgrx::pg_sys::ScanDirection::ForwardScanDirection;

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

    /// Reads up to this many rows, and says whether it has come to the end.
    ///
    /// # Safety
    /// As for [`Contents::step`].
    pub unsafe fn read(&mut self, storage: &Storage, keys: &mut Keys, mut allowed: usize) -> bool {
        while let Some(&store) = self.stores.last() {
            self.choose_way(storage, store);
            let rows = self.rows.as_mut().expect("a way to read the store");
            // SAFETY: the caller's promise.
            while let Some(row) = unsafe { rows.step(ForwardScanDirection) } {
                if is_shadow(store, row) {
                    keys.add(row, &storage.layout.stored_key);
                }
                (self.count, allowed) = (self.count + 1, allowed - 1);
                if allowed == 0 {
                    return false;
                }
            }
            self.stores.pop();
            (self.rows, self.enough_for_whole) = (None, 0);
        }
        true
    }

    /// Starts over on the whole heap once the branch has proved to be a large part of it.
    fn choose_way(&mut self, storage: &Storage, store: Store) {
        if self.count < self.enough_for_whole {
            return;
        }
        self.enough_for_whole = Contents::enough_for_whole(storage, store, self.count);
        let whole = self.count >= self.enough_for_whole;
        if whole || self.rows.is_none() {
            self.rows = Some(Contents::new(storage, store, self.view, self.content, whole));
        }
        if whole {
            self.enough_for_whole = usize::MAX;
        }
    }
}
