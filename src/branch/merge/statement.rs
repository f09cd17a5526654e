//! One statement that is written from stored rows, which are fed to it one at a time.

use super::finder::{Finder, Rewritten};
use crate::branch::storage::Storage;
use crate::pg::feed::{Plan, Run, Subject, Write};
use crate::pg::memory::Scratch;
use crate::pg::value::Value;
use crate::pg::{Code, Error, Oid, catalog};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A plan, with the names of the columns that each of its writes takes.
pub struct Planned {
    plan: Plan,
    targets: Vec<Oid>,
    columns: Vec<Vec<String>>,
    rewritten: Rewritten,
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
            rewritten: Rewritten::default(),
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
            finder: memory.keep(|| Finder::knowing(run.view(), planned.rewritten.clone())),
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
