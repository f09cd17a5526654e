//! Giving each key that is written its shadow.

use super::OldRow;
use crate::branch::log::{self, recorder, transaction};
use crate::branch::overlay::table::Table;
use crate::branch::storage::{ABSENT, CREATED, LIVE, NESTED, Storage, Store, Tag};
use crate::branch::touched::Touch;
use crate::branch::version::{self, Subject};
use crate::pg::heap;
use crate::pg::tuple::{Row, View};
use crate::pg::value::Value;

/// A row can be its own shadow if its tag says all that a shadow's would, and main has no row for it to hide yet.
pub fn kind_for_insert(table: &Table, storage: &Storage, tag: Tag, row: &[Value]) -> i64 {
    let is_new_to_main = || {
        storage.layout.key_index.is_none_or(|key| {
            let index = table.indexes().find(|index| index.rel.oid() == key);
            index.is_some_and(|index| {
                !heap::may_have(*index.rel, &storage.key(row).collect::<Row>())
            })
        })
    };
    let is_created = tag.is_entry()
        && !recorder::is_nested()
        && !storage.layout.key_is_deferrable
        && is_new_to_main();
    table.note(if is_created { Touch::Created } else { Touch::Written });
    if is_created { CREATED } else { LIVE }
}

/// For a key that has been found free, and is in the twin's index. It hides a row that main inserts later.
pub fn new_key(table: &Table, storage: &Storage, is_created: bool, key: &[Value]) {
    if is_created {
        version::advance(Subject::Shadows, table.content, table.rel.oid());
    } else if !storage.has_key() || !is_in_store(table, storage, key) {
        add(table, storage, first_touch(table, ABSENT), &storage.only_key(key));
    }
}

/// For a row that has just been updated or deleted. What else it stood for goes to the other stores.
pub fn replaced(table: &Table, storage: &Storage, old: &OldRow) {
    let Some(tag) = old.tag else { return add(table, storage, first_touch(table, 0), &old.row) };
    if tag.kind == CREATED && !is_in_store(table, storage, &old.row) {
        add(table, storage, Tag { kind: ABSENT, step: 0, ..tag }, &storage.only_key(&old.row));
    }
    log::move_out_of_twin(storage, tag, &old.row);
}

fn is_in_store(table: &Table, storage: &Storage, row: &[Value]) -> bool {
    storage.heap(Store::Shadows).has(View::now(), &storage.prefix(table.content, row))
}

fn first_touch(table: &Table, flags: i64) -> Tag {
    let kind = flags | if recorder::is_nested() { NESTED } else { 0 };
    let (txn, seq) = (transaction::id(table.content), transaction::next_seq());
    Tag { txn, seq, ..Tag::new(table.content, kind) }
}

fn add(table: &Table, storage: &Storage, tag: Tag, row: &[Value]) {
    storage.insert(Store::Shadows, tag, row);
    version::advance(Subject::Shadows, table.content, table.rel.oid());
}
