//! Keeping the rows that a branch has read, so that a merge can tell whether they have moved.

use super::log::transaction;
use super::record::Content;
use super::storage::{Storage, Store, Tag};
use super::touched::{self, Touch};
use crate::pg::heap::Scan;
use crate::pg::tuple::View;
use crate::pg::value::Value;

/// Reads and writes the store outside any snapshot, so that reading makes no conflict under SERIALIZABLE.
pub struct Reads<'a> {
    storage: &'a Storage,
    content: Content,
    known: Scan,
}

impl<'a> Reads<'a> {
    pub fn new(storage: &'a Storage, content: Content) -> Self {
        Self { storage, content, known: storage.scan(Store::Reads, View::now()) }
    }

    /// Only the first touch counts. Two transactions may both think that theirs is; then both rows are checked.
    pub fn record(&mut self, row: &[Value]) {
        if self.known.find(&self.storage.prefix(self.content, row), |_| true).is_none() {
            transaction::count_read(self.content);
            keep(self.storage, self.content, 0, row);
        }
    }
}

pub fn record(storage: &Storage, content: Content, row: &[Value]) {
    Reads::new(storage, content).record(row);
}

/// Has the merge expect this row on main, or with the flag `ABSENT` no row of this key.
pub fn keep(storage: &Storage, content: Content, flags: i64, row: &[Value]) {
    touched::note(content, storage.table.oid(), Touch::Read);
    storage.insert(Store::Reads, Tag::new(content, flags), row);
}
