//! One logged write, and its rows in a table's log store.
//!
//! Mostly one row says it all: the input of an insert or an update, or the row that was deleted. The row as it
//! was, or as triggers left it, goes before that under the same number, where the input does not tell.
//!
//! Where that one row is the very row that the write put into the twin, it is not stored twice: the twin's row is
//! the entry, and moves to the log store only when a later write replaces it.

use super::Op;
use crate::branch::storage::{Storage, Store, Stored, Tag};
use crate::pg::column::Column;
use crate::pg::heap::Scan;
use crate::pg::tuple::{KeptRow, Row};
use crate::pg::value::Value;
use std::rc::Rc;

const OLD: i32 = 0;
const NEW: i32 = 1;
const INPUT: i32 = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Written,
    /// A trigger took the row and wrote elsewhere, or nothing.
    Diverted,
    /// An upsert's row, which ran the BEFORE INSERT triggers and then met a conflict. No write of its own.
    Conflicted,
}

/// Its values live until the next entry of the same table is read.
pub struct Entry {
    pub storage: Rc<Storage>,
    pub seq: i32,
    pub step: i32,
    pub outcome: Outcome,
    pub input: Row,
    old: Option<KeptRow>,
    new: Option<KeptRow>,
}

impl Entry {
    /// For an update or a delete: a row with the key and the unique values that its row had before.
    pub fn old(&self) -> &[Value] {
        self.old.as_deref().unwrap_or(&self.input)
    }

    /// For an insert or an update: the row that was written.
    pub fn written(&self) -> &[Value] {
        self.new.as_deref().unwrap_or(&self.input)
    }

    pub fn keyed(&self, op: Op) -> &[Value] {
        if op == Op::Insert { self.written() } else { self.old() }
    }

    pub(super) fn in_twin(storage: &Rc<Storage>, Stored { row, tag, .. }: Stored) -> Self {
        let (storage, outcome) = (storage.clone(), Outcome::Written);
        Self { storage, seq: tag.seq, step: tag.step, outcome, input: row, old: None, new: None }
    }

    pub(super) fn read(storage: &Rc<Storage>, scan: &mut Scan) -> Option<Self> {
        let (mut old, mut new) = (None, None);
        loop {
            let stored = storage.stored(scan.forward()?);
            match stored.tag.kind {
                OLD => old = Some(KeptRow::new(*storage.table, &stored.row)),
                NEW => new = Some(KeptRow::new(*storage.table, &stored.row)),
                kind => {
                    let outcome = [Outcome::Written, Outcome::Diverted, Outcome::Conflicted]
                        [(kind - INPUT) as usize];
                    let Tag { seq, step, .. } = stored.tag;
                    return Some(Self {
                        storage: storage.clone(),
                        seq,
                        step,
                        outcome,
                        input: stored.row,
                        old,
                        new,
                    });
                }
            }
        }
    }
}

pub(super) struct Images<'a> {
    pub old: Option<&'a [Value]>,
    /// Before any trigger ran. For a delete, the same as `old`.
    pub input: &'a [Value],
    /// What was written, if triggers came between.
    pub new: Option<&'a [Value]>,
}

/// Whether the row that a write puts into the twin can be its entry too, with no trigger having had a say.
pub(super) fn fits_in_twin(storage: &Storage, old: Option<&[Value]>, new: &[Value]) -> bool {
    // The log would copy such a value when the row is replaced, whether or not the write had set it.
    let carries_large_value =
        || storage.columns().iter().any(|column| column.is_out_of_line(new[column.position]));
    old.is_none_or(|old| !needs_old_row(storage, old, new) && !carries_large_value())
}

/// For a row of the twin that has just been updated or deleted. A snapshot sees either it or the copy.
pub fn move_out_of_twin(storage: &Storage, tag: Tag, row: &[Value]) {
    if tag.is_entry() {
        storage.insert(Store::Log, Tag { kind: INPUT, ..tag }, row);
    }
}

fn is_key(storage: &Storage, column: &Column) -> bool {
    let layout = &storage.layout;
    layout.key.contains(&column.position) || layout.referenceable.contains(&column.position)
}

fn differ(column: &Column, a: &[Value], b: &[Value]) -> bool {
    !column.same_bytes(a[column.position], b[column.position])
}

fn needs_old_row(storage: &Storage, old: &[Value], input: &[Value]) -> bool {
    // Policies decide by the old row who may see the entry, and a key that can be there twice does not find it.
    let all_count = storage.table.is_view()
        || storage.table.has_row_security()
        || storage.layout.key_is_deferrable;
    let counts = |column| all_count || is_key(storage, column);
    storage.columns().iter().any(|column| counts(column) && differ(column, old, input))
}

pub(super) fn write(
    storage: &Storage,
    tag: Tag,
    outcome: Outcome,
    images: Images,
    is_needed: impl Fn(&str) -> bool,
) {
    let insert = |kind, row: &[Value]| {
        // A large value that the write only carries along need not be copied, unless a policy may look at it.
        let mut unneeded = storage
            .columns()
            .iter()
            .filter(|column| {
                column.is_out_of_line(row[column.position])
                    && !is_key(storage, column)
                    && !is_needed(&column.name)
            })
            .peekable();
        if unneeded.peek().is_none() || storage.table.has_row_security() || storage.table.is_view()
        {
            return storage.insert(Store::Log, Tag { kind, ..tag }, row);
        }
        let mut lean = row.to_vec();
        unneeded.for_each(|column| lean[column.position] = None);
        storage.insert(Store::Log, Tag { kind, ..tag }, &lean)
    };
    let Images { old, input, new } = images;
    if let Some(old) = old.filter(|old| needs_old_row(storage, old, input)) {
        insert(OLD, old);
    }
    if let Some(new) =
        new.filter(|new| storage.columns().iter().any(|column| differ(column, new, input)))
    {
        insert(NEW, new);
    }
    insert(INPUT + outcome as i32, input);
}
