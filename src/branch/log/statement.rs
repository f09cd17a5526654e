//! A logged statement, and its rows in `ramal.log_statement`.

use super::Outcome;
use crate::branch::record::Content;
use crate::branch::storage::Storage;
use crate::pg::Oid;
use crate::pg::column::Column;
use crate::pg::heap::Heap;
use crate::pg::tuple::Slot;
use crate::pg::value::{Regclass, Timestamp, ToSql};

pub use crate::pg::feed::Op;

/// The action of a part that stands for this command rather than for writes.
const SET_CONSTRAINTS: [&str; 2] = ["SET CONSTRAINTS IMMEDIATE", "SET CONSTRAINTS DEFERRED"];

#[derive(Clone)]
pub struct Statement {
    pub txn: i64,
    pub first_seq: i32,
    pub last_seq: i32,
    /// Run by a trigger or a cascade, which a replay runs again.
    pub nested: bool,
    /// A BEFORE or INSTEAD OF trigger had a say in what it wrote.
    pub triggered: bool,
    pub actor: Oid,
    pub settings: i64,
    pub at: Timestamp,
    pub parts: Vec<Part>,
}

#[derive(Clone)]
pub struct Part {
    pub step: i32,
    pub op: Op,
    pub action: String,
    /// The relation that the statement named, or the table behind it; `None` once that is dropped.
    pub target: Option<Oid>,
    /// The columns that the statement named, as opposed to those that took their defaults.
    pub assigned: Vec<String>,
    pub added: Vec<String>,
    /// The owner of the view or rule through which it wrote, and that view.
    pub checked_as: Option<Oid>,
    pub via: Option<Oid>,
    /// It read the table too, so SELECT policies applied.
    pub selects: bool,
    pub entries: i64,
    /// The tables that hold its entries: for a partitioned target, the partitions.
    pub relations: Vec<Oid>,
}

impl Part {
    pub fn new(op: Op, action: &str, target: Option<Oid>, assigned: Vec<String>) -> Self {
        let action = action.to_owned();
        Self {
            step: 0,
            op,
            action,
            target,
            assigned,
            added: Vec::new(),
            checked_as: None,
            via: None,
            selects: false,
            entries: 0,
            relations: Vec::new(),
        }
    }

    /// `names` are schemas and constraints in turn, with an empty schema for none; no names means ALL.
    pub fn set_constraints(names: Vec<String>, deferred: bool) -> Self {
        Self::new(Op::Update, SET_CONSTRAINTS[usize::from(deferred)], None, names)
    }

    /// Whether its entries' input has a value for this column.
    pub fn gives(&self, column: &Column) -> bool {
        match self.op {
            Op::Insert => !column.generated && !self.added.contains(&column.name),
            Op::Update => self.assigned.contains(&column.name),
            Op::Delete => false,
        }
    }

    /// Takes note of a new entry.
    pub(super) fn count(&mut self, storage: &Storage, outcome: Outcome) {
        self.entries += i64::from(outcome != Outcome::Conflicted);
        let table = storage.table.oid();
        if let Err(place) = self.relations.binary_search_by_key(&table.to_u32(), |oid| oid.to_u32())
        {
            self.relations.insert(place, table);
        }
    }

    /// For a SET CONSTRAINTS: whether it deferred.
    pub fn defers_constraints(&self) -> Option<bool> {
        SET_CONSTRAINTS
            .iter()
            .position(|&action| action == self.action)
            .map(|deferred| deferred == 1)
    }
}

impl Statement {
    pub fn part(&self, step: i32) -> (usize, &Part) {
        self.parts
            .iter()
            .enumerate()
            .find(|(_, part)| part.step == step)
            .expect("the part of an entry")
    }

    pub(super) fn write(&self, content: Content, statements: &Heap) {
        for part in &self.parts {
            let relations: Vec<Regclass> = part.relations.iter().copied().map(Regclass).collect();
            statements.insert(&[
                content.to_sql(),
                self.txn.to_sql(),
                self.at.to_sql(),
                part.entries.to_sql(),
                self.settings.to_sql(),
                part.step.to_sql(),
                self.first_seq.to_sql(),
                self.last_seq.to_sql(),
                self.actor.to_sql(),
                part.target.to_sql(),
                part.checked_as.to_sql(),
                part.via.to_sql(),
                (part.op as i16).to_sql(),
                self.nested.to_sql(),
                part.selects.to_sql(),
                self.triggered.to_sql(),
                part.action.to_sql(),
                part.assigned.to_sql(),
                None,
                relations.to_sql(),
            ]);
        }
    }

    /// The statement with one of its parts.
    pub(super) fn read(row: Slot) -> Self {
        let relations = row.read(19);
        let part = Part {
            entries: row.read(3),
            step: row.read(5),
            target: row.read(9),
            checked_as: row.read(10),
            via: row.read(11),
            op: Op::ALL[row.read::<i16>(12) as usize],
            selects: row.read(14),
            action: row.read(16),
            assigned: row.read(17),
            added: row.read::<Option<_>>(18).unwrap_or_default(),
            relations,
        };
        Self {
            txn: row.read(1),
            at: row.read(2),
            settings: row.read(4),
            first_seq: row.read(6),
            last_seq: row.read(7),
            actor: row.read(8),
            nested: row.read(13),
            triggered: row.read(15),
            parts: vec![part],
        }
    }
}
