//! Reading a branch's log, oldest first.

use super::entries::{Entries, TableLog};
use super::{Entry, Op, Statement, transaction};
use crate::branch::record::Content;
use crate::branch::schema;
use crate::branch::storage::Storage;
use crate::pg::heap::{Heap, Scan};
use crate::pg::memory::Scratch;
use crate::pg::relation::Lock;
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{Oid, check_for_interrupts, identity, spi};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

pub struct Log {
    /// Of the statements. Beginning one costs more than most transactions have rows.
    spare_scan: Cell<Option<Scan>>,
    tables: RefCell<FxHashMap<Oid, Option<Rc<TableLog>>>>,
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
            spare_scan: Cell::new(None),
            tables: RefCell::default(),
            statements,
            content,
            view,
            memory: Scratch::new(),
        }
    }

    pub fn storage(&self, relation: Oid) -> Option<Rc<Storage>> {
        self.table(relation).map(|table| table.storage.clone())
    }

    fn table(&self, relation: Oid) -> Option<Rc<TableLog>> {
        let known = self.tables.borrow().get(&relation).cloned();
        known.unwrap_or_else(|| {
            let table = Storage::find(relation, Lock::Read).map(|storage| {
                Rc::new(self.memory.keep(|| TableLog::new(storage, self.content, self.view)))
            });
            self.tables.borrow_mut().insert(relation, table.clone());
            table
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
        let mut rows = self
            .spare_scan
            .take()
            .unwrap_or_else(|| self.memory.keep(|| self.statements.scan(self.view)));
        rows.seek(&prefix);
        let (mut rows, scratch) = (Some(rows), self.memory.keep(Scratch::new));
        let mut parts = std::iter::from_fn(move || {
            check_for_interrupts();
            let part = rows.as_mut()?.forward().map(|row| scratch.fresh(|| Statement::read(row)));
            if part.is_none() {
                self.spare_scan.set(Some(rows.take()?));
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

    /// A statement's own entries, in order. They must not outlive the log.
    pub fn entries(&self, statement: &Statement) -> Entries {
        let mut relations: Vec<Oid> =
            statement.parts.iter().flat_map(|part| part.relations.iter().copied()).collect();
        relations.sort_unstable_by_key(|relation| relation.to_u32());
        relations.dedup();
        let tables: Vec<_> =
            relations.into_iter().filter_map(|relation| self.table(relation)).collect();
        Entries::new(statement, &tables)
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
