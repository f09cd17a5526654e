//! One statement's entries in order, from the log store and the twin of each table that it wrote.

use super::{Entry, Statement};
use crate::branch::record::Content;
use crate::branch::storage::{Storage, Store, Tag};
use crate::pg::check_for_interrupts;
use crate::pg::heap::Scan;
use crate::pg::memory::Context;
use crate::pg::tuple::{OwnedSlot, Tid, View};
use crate::pg::value::ToSql;
use std::cell::{OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::rc::Rc;

/// What one table holds of a branch's log.
pub struct TableLog {
    /// Scans and slots that no one is using. Making one costs more than most statements' entries.
    spare_scans: RefCell<Vec<Scan>>,
    spare_slots: RefCell<Vec<OwnedSlot>>,
    pub storage: Rc<Storage>,
    content: Content,
    view: View,
    memory: Context,
    /// The twin has no index in the log's order, so its entries are listed once, in 24 bytes each.
    in_twin: OnceCell<Vec<Listed>>,
}

struct Listed {
    txn: i64,
    seq: i32,
    step: i32,
    tid: Tid,
}

enum Cursor {
    Log(Scan),
    Twin(Range<usize>, OwnedSlot),
}

impl TableLog {
    /// It must not outlive the current memory context.
    pub fn new(storage: Storage, content: Content, view: View) -> Self {
        Self {
            spare_scans: RefCell::default(),
            spare_slots: RefCell::default(),
            storage: Rc::new(storage),
            content,
            view,
            memory: Context::current(),
            in_twin: OnceCell::new(),
        }
    }

    fn in_twin(&self) -> &[Listed] {
        self.in_twin.get_or_init(|| {
            let (mut rows, mut listed) =
                (self.storage.all(Store::Twin, self.view, self.content), Vec::new());
            while let Some(row) = rows.forward() {
                check_for_interrupts();
                let tag @ Tag { txn, seq, step, .. } = Tag::of(row);
                listed.extend(tag.is_entry().then(|| Listed { txn, seq, step, tid: row.tid() }));
            }
            listed.sort_unstable_by_key(|entry| (entry.txn, entry.seq));
            listed
        })
    }

    /// It includes the entries of statements that ran inside this one.
    fn range_in_twin(&self, statement: &Statement) -> Range<usize> {
        let (listed, txn) = (self.in_twin(), statement.txn);
        listed.partition_point(|entry| (entry.txn, entry.seq) < (txn, statement.first_seq))
            ..listed.partition_point(|entry| (entry.txn, entry.seq) <= (txn, statement.last_seq))
    }

    fn twin_cursor(&self, range: Range<usize>) -> Cursor {
        let spare = self.spare_slots.borrow_mut().pop();
        Cursor::Twin(
            range,
            spare.unwrap_or_else(|| self.memory.keep(|| self.storage.slot(Store::Twin))),
        )
    }

    fn log_cursor(&self, statement: &Statement) -> Cursor {
        let spare = self.spare_scans.borrow_mut().pop();
        let mut scan =
            spare.unwrap_or_else(|| self.memory.keep(|| self.storage.scan(Store::Log, self.view)));
        scan.seek_between(
            &[self.content.to_sql(), statement.txn.to_sql()],
            statement.first_seq.to_sql(),
            statement.last_seq.to_sql(),
        );
        Cursor::Log(scan)
    }

    fn next(&self, cursor: &mut Cursor, steps: &[i32]) -> Option<Entry> {
        let storage = &self.storage;
        match cursor {
            Cursor::Log(scan) => std::iter::from_fn(|| Entry::read(storage, scan))
                .find(|entry| steps.contains(&entry.step)),
            Cursor::Twin(range, slot) => {
                let listed = self.in_twin();
                let entry =
                    range.map(|at| &listed[at]).find(|entry| steps.contains(&entry.step))?;
                Some(Entry::in_twin(
                    storage,
                    storage.stored(storage.fetch(Store::Twin, entry.tid, slot)),
                ))
            }
        }
    }
}

/// Each entry lives until the next is asked for.
pub struct Entries {
    /// Each with the entry that it is on.
    cursors: Vec<(Cursor, Rc<TableLog>, Option<Entry>)>,
    steps: Vec<i32>,
    /// The cursors that are on no entry, and the others by their entry's number.
    behind: Vec<usize>,
    order: BinaryHeap<Reverse<(i32, usize)>>,
}

impl Entries {
    pub fn new(statement: &Statement, tables: &[Rc<TableLog>]) -> Self {
        let steps: Vec<i32> = statement.parts.iter().map(|part| part.step).collect();
        let (mut cursors, mut found) = (Vec::new(), 0);
        for table in tables {
            let range = table.range_in_twin(statement);
            let own = table.in_twin()[range.clone()]
                .iter()
                .filter(|entry| steps.contains(&entry.step))
                .count();
            cursors.extend((own > 0).then(|| (table.twin_cursor(range), table.clone(), None)));
            found += own as i64;
        }
        // With triggers, there can be entries that are no writes and were not counted.
        if statement.triggered || found < statement.parts.iter().map(|part| part.entries).sum() {
            cursors.extend(
                tables.iter().map(|table| (table.log_cursor(statement), table.clone(), None)),
            );
        }
        Self { behind: (0..cursors.len()).collect(), cursors, steps, order: BinaryHeap::new() }
    }
}

impl Iterator for Entries {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        check_for_interrupts();
        for place in self.behind.drain(..) {
            let (cursor, table, head) = &mut self.cursors[place];
            *head = table.next(cursor, &self.steps);
            self.order.extend(head.as_ref().map(|entry| Reverse((entry.seq, place))));
        }
        let Reverse((_, place)) = self.order.pop()?;
        self.behind.push(place);
        self.cursors[place].2.take()
    }
}

impl Drop for Entries {
    fn drop(&mut self) {
        for (cursor, table, _) in self.cursors.drain(..) {
            match cursor {
                Cursor::Log(scan) => table.spare_scans.borrow_mut().push(scan),
                Cursor::Twin(_, slot) => table.spare_slots.borrow_mut().push(slot),
            }
        }
    }
}
