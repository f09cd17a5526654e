//! Giving each key that is written its shadow.

use super::OldRow;
use crate::branch::log::{self, recorder, transaction};
use crate::branch::overlay::table::Table;
use crate::branch::storage::{ABSENT, NESTED, Storage, Store, Tag};
use crate::branch::touched::{self, Touch};
use crate::branch::version::{self, Subject};
use crate::pg::heap;
use crate::pg::tuple::View;
use crate::pg::value::Value;

/// An inserted row can be its own shadow if its tag says all that a shadow's would, and its key is new on both sides.
pub fn is_its_own(table: &Table, storage: &Storage, tag: Tag, row: &[Value]) -> bool {
    let is_new = |key_index| {
        let prefix = storage.prefix(table.content, row);
        let on_main = table.indexes().find(|index| index.rel.oid() == key_index);
        on_main.is_some_and(|index| !heap::may_have(*index.rel, &prefix[1..]))
            && !(touched::of(table.content, table.rel.oid()).has(Touch::Written)
                && heap::may_have(*storage.heap(Store::Shadows).index, &prefix))
    };
    let is_created = tag.is_entry()
        && !recorder::is_nested()
        && !storage.layout.key_is_deferrable
        && storage.layout.key_index.is_none_or(is_new);
    table.note(if is_created { Touch::Created } else { Touch::Written });
    is_created
}

/// For a key that has been found free, and is in the twin's index. It hides a row that main inserts later.
pub fn new_key(table: &Table, storage: &Storage, is_created: bool, key: &[Value]) {
    if is_created {
        version::advance(Subject::Shadows(table.content, table.rel.oid()));
    } else if !storage.has_key()
        || !storage.heap(Store::Shadows).has(View::now(), &storage.prefix(table.content, key))
    {
        add(table, storage, first_touch(table, ABSENT), &storage.only_key(key));
    }
}

/// For a row that has just been updated or deleted. What else it stood for goes to the other stores.
pub fn replaced(table: &Table, storage: &Storage, old: &OldRow) {
    let Some(tag) = old.tag else { return add(table, storage, first_touch(table, 0), &old.row) };
    let moved = Tag { is_created: false, ..tag };
    if tag.is_created {
        add(table, storage, Tag { kind: ABSENT, step: 0, ..moved }, &storage.only_key(&old.row));
    }
    log::move_out_of_twin(storage, moved, &old.row);
}

fn first_touch(table: &Table, flags: i32) -> Tag {
    let kind = flags | if recorder::is_nested() { NESTED } else { 0 };
    let (txn, seq) = (transaction::id(table.content), transaction::next_seq());
    Tag { txn, seq, ..Tag::new(table.content, kind) }
}

fn add(table: &Table, storage: &Storage, tag: Tag, row: &[Value]) {
    storage.insert(Store::Shadows, tag, row);
    version::advance(Subject::Shadows(table.content, table.rel.oid()));
}
