//! Reading a branch's log, oldest first.

use super::{Entry, Op, Statement, transaction};
use crate::branch::record::Content;
use crate::branch::schema;
use crate::branch::storage::{Storage, Store};
use crate::pg::heap::{Heap, Scan};
use crate::pg::memory::Scratch;
use crate::pg::relation::Lock;
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{Oid, check_for_interrupts, identity, spi};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::rc::Rc;

pub struct Log {
    /// Scans that no one is using. Beginning one costs more than most statements' entries.
    spare_scans: RefCell<FxHashMap<Oid, Scan>>,
    storages: RefCell<FxHashMap<Oid, Option<Rc<Storage>>>>,
    statements: Heap,
    pub content: Content,
    pub view: View,
    memory: Scratch,
}

#[derive(Clone, Copy)]
pub struct Transaction {
    pub id: i64,
    /// Who committed it, and so ran its deferred triggers.
    pub actor: Oid,
}

impl Log {
    pub fn open(content: Content, view: View) -> Self {
        let statements = schema::get().statement.read();
        Self {
            spare_scans: RefCell::default(),
            storages: RefCell::default(),
            statements,
            content,
            view,
            memory: Scratch::new(),
        }
    }

    pub fn storage(&self, relation: Oid) -> Option<Rc<Storage>> {
        let known = self.storages.borrow().get(&relation).cloned();
        known.unwrap_or_else(|| {
            let storage = Storage::find(relation, Lock::Read).map(Rc::new);
            self.storages.borrow_mut().insert(relation, storage.clone());
            storage
        })
    }

    /// In the order that they committed, with the running one last.
    pub fn transactions(&self) -> Vec<Transaction> {
        let commits = schema::get().commit.read();
        let mut rows = commits.matching(self.view, &[self.content.to_sql()]);
        let mut committed = Vec::new();
        while let Some(row) = rows.forward() {
            committed.extend(
                row.read::<Option<i64>>(3).map(|id| (row.read::<i64>(1), id, row.read::<Oid>(4))),
            );
        }
        // Equal positions are transactions that ran side by side; any order will do that is always the same.
        committed.sort_unstable_by_key(|&(position, id, _)| (position, id));
        let running = transaction::running(self.content)
            .map(|id| Transaction { id, actor: identity::outer_user() });
        committed
            .into_iter()
            .map(|(_, id, actor)| Transaction { id, actor })
            .chain(running)
            .collect()
    }

    /// Each transaction's place in that order.
    pub fn ranks(&self) -> FxHashMap<i64, u32> {
        self.transactions().iter().map(|transaction| transaction.id).zip(0..).collect()
    }

    /// Those of one transaction in the order that they began, or with `None` all, transaction by transaction.
    pub fn statements(&self, txn: Option<i64>) -> impl Iterator<Item = Statement> + '_ {
        let prefix: Vec<_> =
            [Some(self.content.0), txn].into_iter().flatten().map(|id| id.to_sql()).collect();
        let mut rows = self.scan(self.statements.table.oid(), &self.statements);
        rows.seek(&prefix);
        let (mut rows, scratch) = (Some(rows), self.memory.keep(Scratch::new));
        let mut parts = std::iter::from_fn(move || {
            check_for_interrupts();
            let part = rows.as_mut()?.forward().map(|row| scratch.fresh(|| Statement::read(row)));
            if part.is_none() {
                self.spare_scans.borrow_mut().insert(self.statements.table.oid(), rows.take()?);
            }
            part
        })
        .peekable();
        std::iter::from_fn(move || {
            let mut statement = parts.next()?;
            while let Some(more) = parts
                .next_if(|part| (part.txn, part.first_seq) == (statement.txn, statement.first_seq))
            {
                statement.parts.extend(more.parts);
            }
            Some(statement)
        })
    }

    fn scan(&self, key: Oid, heap: &Heap) -> Scan {
        let spare = self.spare_scans.borrow_mut().remove(&key);
        spare.unwrap_or_else(|| self.memory.keep(|| heap.scan(self.view)))
    }

    /// A statement's own entries, in order.
    pub fn entries(&self, statement: &Statement) -> Entries<'_> {
        let mut relations: Vec<Oid> =
            statement.parts.iter().flat_map(|part| part.relations.iter().copied()).collect();
        relations.sort_unstable_by_key(|relation| relation.to_u32());
        relations.dedup();
        let cursor = |storage: Rc<Storage>| {
            let mut scan = self.scan(storage.table.oid(), storage.heap(Store::Log));
            scan.seek_between(
                &[self.content.to_sql(), statement.txn.to_sql()],
                statement.first_seq.to_sql(),
                statement.last_seq.to_sql(),
            );
            Cursor { storage, scan, head: None }
        };
        let cursors: Vec<Cursor> = relations
            .into_iter()
            .filter_map(|relation| self.storage(relation))
            .map(cursor)
            .collect();
        let steps = statement.parts.iter().map(|part| part.step).collect();
        Entries {
            log: self,
            behind: (0..cursors.len()).collect(),
            cursors,
            steps,
            order: BinaryHeap::new(),
        }
    }

    /// Visits every entry in the order that it was written, those of nested statements included.
    pub fn for_each_entry(&self, mut visit: impl FnMut(&Statement, &Entry)) {
        let scratch = Scratch::new();
        for transaction in self.transactions() {
            let mut statements = self.statements(Some(transaction.id)).peekable();
            while let Some(statement) = statements.next() {
                self.walk(&statement, &mut statements, &mut |statement, entry| {
                    scratch.fresh(|| visit(statement, entry))
                });
            }
        }
    }

    fn walk(
        &self,
        statement: &Statement,
        later: &mut std::iter::Peekable<impl Iterator<Item = Statement>>,
        visit: &mut dyn FnMut(&Statement, &Entry),
    ) {
        let mut entries = self.entries(statement);
        loop {
            let entry = entries.next();
            let before = entry.as_ref().map_or(statement.last_seq, |entry| entry.seq);
            while let Some(inner) = later.next_if(|inner| inner.first_seq <= before) {
                self.walk(&inner, later, visit);
            }
            let Some(entry) = entry else { return };
            visit(statement, &entry);
        }
    }
}

struct Cursor {
    scan: Scan,
    storage: Rc<Storage>,
    head: Option<Entry>,
}

/// Merges the entries of a statement's tables. Each entry lives until the next is asked for.
pub struct Entries<'a> {
    log: &'a Log,
    cursors: Vec<Cursor>,
    steps: Vec<i32>,
    /// The cursors that have no head, and the others by their head's number.
    behind: Vec<usize>,
    order: BinaryHeap<Reverse<(i32, usize)>>,
}

impl Iterator for Entries<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        check_for_interrupts();
        for place in self.behind.drain(..) {
            let Cursor { scan, storage, head } = &mut self.cursors[place];
            *head = std::iter::from_fn(|| Entry::read(storage, scan))
                .find(|entry| self.steps.contains(&entry.step));
            self.order.extend(head.as_ref().map(|entry| Reverse((entry.seq, place))));
        }
        let Reverse((_, place)) = self.order.pop()?;
        self.behind.push(place);
        self.cursors[place].head.take()
    }
}

impl Drop for Entries<'_> {
    fn drop(&mut self) {
        let scans = self.cursors.drain(..).map(|cursor| (cursor.storage.table.oid(), cursor.scan));
        self.log.spare_scans.borrow_mut().extend(scans);
    }
}

/// The distinct kinds of part in a log.
pub struct Shape {
    pub op: Op,
    pub target: Option<Oid>,
    pub relations: Vec<Oid>,
    pub assigned: Vec<String>,
    pub nested: bool,
    /// A trigger had a say, or main has gained a column that it leaves to a default.
    pub eventful: bool,
    pub actor: Oid,
}

pub fn shapes(content: Content) -> Vec<Shape> {
    let sql = "SELECT DISTINCT op, target::oid, relations::oid[], assigned, nested, triggered OR added IS NOT NULL, actor::oid
               FROM ramal.log_statement WHERE content = $1";
    spi::catalog(sql).bind(content).rows(|row| Shape {
        op: Op::ALL[row.get::<i16>(0) as usize],
        target: row.get(1),
        relations: row.get(2),
        assigned: row.get(3),
        nested: row.get(4),
        eventful: row.get(5),
        actor: row.get(6),
    })
}
