//! One logged write, and its rows in a table's log store.
//!
//! Mostly one row says it all: the input of an insert or an update, or the row that was deleted. The row as it
//! was, or as triggers left it, goes before that under the same number, where the input does not tell.

use super::Op;
use crate::branch::storage::{Storage, Store, Tag};
use crate::pg::heap::Scan;
use crate::pg::tuple::{KeptRow, Row};
use crate::pg::value::Value;
use std::rc::Rc;

const OLD: i64 = 0;
const NEW: i64 = 1;
const INPUT: i64 = 2;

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

pub(super) fn write(
    storage: &Storage,
    tag: Tag,
    outcome: Outcome,
    images: Images,
    is_needed: impl Fn(&str) -> bool,
) {
    let layout = &storage.layout;
    let is_key =
        |position| layout.key.contains(&position) || layout.referenceable.contains(&position);
    let insert = |kind, row: &[Value]| {
        // A large value that the write only carries along need not be copied, unless a policy may look at it.
        let mut unneeded = storage
            .columns()
            .iter()
            .filter(|column| {
                column.is_out_of_line(row[column.position])
                    && !is_key(column.position)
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
    let differs = |row: &[Value], in_keys_only: bool| {
        let mut columns =
            storage.columns().iter().filter(|column| !in_keys_only || is_key(column.position));
        columns
            .any(|column| !column.same_bytes(row[column.position], images.input[column.position]))
    };
    let new = images.new.filter(|new| differs(new, false));
    // Policies decide by the old row who may see the entry, and a key that can be there twice does not find it.
    let needs_whole_old_row =
        storage.table.is_view() || storage.table.has_row_security() || layout.key_is_deferrable;
    if let Some(old) = images.old.filter(|old| differs(old, !needs_whole_old_row)) {
        insert(OLD, old);
    }
    if let Some(new) = new {
        insert(NEW, new);
    }
    insert(INPUT + outcome as i64, images.input);
}
