//! One statement that is written from stored rows: finding the rows that it is about, and feeding it their values.

use crate::branch::overlay;
use crate::branch::storage::Storage;
use crate::pg::feed::{Plan, Run, Subject, Write};
use crate::pg::heap::KeyScan;
use crate::pg::memory::Scratch;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::{Row, Tid, View};
use crate::pg::value::Value;
use crate::pg::{Code, Error, Oid, catalog};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// A plan, with the names of the columns that each of its writes takes.
pub struct Planned {
    plan: Plan,
    targets: Vec<Oid>,
    columns: Vec<Vec<String>>,
    _memory: Scratch,
}

impl Planned {
    pub fn new(writes: &[Write]) -> Self {
        let columns = writes
            .iter()
            .map(|write| write.columns.iter().map(|column| column.name.clone()).collect())
            .collect();
        let memory = Scratch::new();
        Self {
            plan: memory.keep(|| Plan::new(writes)),
            targets: writes.iter().map(|write| write.target.oid()).collect(),
            columns,
            _memory: memory,
        }
    }
}

pub struct Running {
    pub finder: Finder,
    pub run: Run,
    pub planned: Rc<Planned>,
    /// Where each write's columns are in the rows of each table.
    positions: FxHashMap<(usize, Oid), Vec<Option<usize>>>,
    _memory: Scratch,
}

impl Running {
    pub fn start(planned: Rc<Planned>) -> Self {
        let memory = Scratch::new();
        let run = memory.keep(|| Run::start(&planned.plan));
        Self {
            finder: memory.keep(|| Finder::new(run.view())),
            run,
            planned,
            positions: FxHashMap::default(),
            _memory: memory,
        }
    }

    /// `row` has the shape of the storage's table, which may be a partition of the write's target.
    pub fn feed(&mut self, write: usize, storage: &Storage, row: &[Value], subject: Subject) {
        let find = |name: &String| storage.column_named(name).map(|column| column.position);
        let positions = self
            .positions
            .entry((write, storage.table.oid()))
            .or_insert_with(|| self.planned.columns[write].iter().map(find).collect());
        if !self.run.feed(write, positions.iter().map(|&position| row[position?]), subject) {
            let is_detached = !catalog::with_all_ancestors(storage.table.oid())
                .contains(&self.planned.targets[write]);
            row_is_missing(if is_detached {
                "its table is no longer part of the one that the statement named"
            } else {
                "a policy hides its row from the role"
            });
        }
    }

    pub fn finish(self) {
        drop(self.finder);
        self.run.finish();
    }
}

pub fn row_is_missing(why: &str) -> ! {
    Error::new(Code("P0002"), why).raise()
}

/// Finds rows by key, on the current side.
pub struct Finder {
    scans: FxHashMap<Oid, (KeyScan, Open)>,
    view: View,
    /// Rows that were found among several with one key. The statement has written them, and goes on to the others.
    taken: FxHashSet<Tid>,
    memory: Scratch,
}

impl Finder {
    pub fn new(view: View) -> Self {
        Self {
            scans: FxHashMap::default(),
            view,
            taken: FxHashSet::default(),
            memory: Scratch::new(),
        }
    }

    /// The row with the key of `row`. Its values live until the next call.
    pub fn find(&mut self, storage: &Storage, row: &[Value]) -> Option<(Tid, Row)> {
        let key_index = storage.layout.key_index?;
        let (scan, _) = self.scans.entry(storage.table.oid()).or_insert_with(|| {
            overlay::expose(storage.table.oid());
            let index = Open::new(key_index, Lock::Read).expect("the index of a locked table");
            (self.memory.keep(|| KeyScan::new(*storage.table, *index, self.view)), index)
        });
        let key: Row = storage.key(row).collect();
        // While a deferrable key is there twice, only their values tell the rows apart.
        let found = match storage.layout.key_is_deferrable && scan.all(&key).count() > 1 {
            true => scan.all(&key).find(|&found| {
                storage.differences(&storage.row_of(found, 0), row).next().is_none()
                    && self.taken.insert(found.tid())
            }),
            false => scan.find(&key),
        };
        found.map(|found| (found.tid(), storage.row_of(found, 0)))
    }
}
