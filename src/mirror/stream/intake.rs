//! Turning decoded transactions into writes: several in one, or one in several parts, and never half of one.

use crate::mirror::board::Ticket;
use crate::mirror::decode::{Commit, Encoder, Listener, Position, Refused, RowEvent};
use crate::mirror::fault::{Fault, Op, Reason, Result};
use crate::mirror::ledger::Ledger;
use crate::mirror::limits;
use crate::mirror::model::Model;
use crate::mirror::plan::{Batch, Change, Planner, Scope};
use crate::mirror::sink::{Contents, Sink};
use crate::pg::faults;
use crate::pg::wal::Lsn;
use std::collections::BTreeSet;
use std::time::Instant;

/// The transaction that is being decoded.
#[derive(Default)]
pub struct Open {
    end: Lsn,
    /// The graph has it already.
    pub is_replay: bool,
    /// Of the parts that have been sent.
    drafted: Option<(usize, usize)>,
    pub is_relevant: bool,
    pub changes_mappings: bool,
    /// Tables that only a copy can bring up to date after it.
    pub spoils: BTreeSet<usize>,
    /// Why it cannot be applied.
    pub objection: Option<Fault>,
    /// Met while sending a part. A callback cannot return it.
    pub failure: Option<Fault>,
    pub commit: Option<Commit>,
}

pub struct Intake<'a> {
    pub sink: &'a mut Sink,
    pub ledger: &'a mut Ledger,
    pub planner: Planner<'a>,
    pub open: Open,
    /// Every transaction up to here is in `batch` or has been sent.
    pub read: Position,
    pub last_sent: Instant,
    /// Leaves whose rows a copy will bring.
    pub ignored: BTreeSet<u32>,
    model: &'a Model,
    mappings: u32,
    encoder: Encoder<'a>,
    batch: Batch,
    contents: Contents,
    gate: Lsn,
}

impl<'a> Intake<'a> {
    pub fn new(model: &'a Model, scope: Scope, sink: &'a mut Sink, ledger: &'a mut Ledger) -> Self {
        let read = sink.position();
        Self {
            sink,
            ledger,
            planner: Planner::new(model, scope),
            open: Open::default(),
            read,
            last_sent: Instant::now(),
            ignored: BTreeSet::new(),
            model,
            mappings: model.mappings,
            encoder: Encoder::new(model),
            batch: Batch::default(),
            contents: Contents::default(),
            gate: if faults::switched_on("no_replay_gate") { Lsn(0) } else { read.end },
        }
    }

    pub fn pass(&mut self, position: Position) {
        if position.end > self.gate {
            self.read = position;
        }
    }

    /// Adds the open transaction, which ends at `position`, to the batch. Returns whether to send that now.
    pub fn accept(&mut self, position: Position) -> bool {
        let open = std::mem::take(&mut self.open);
        self.pass(position);
        if open.is_relevant && !open.is_replay {
            self.contents.transactions += 1;
            self.contents.rows += (self.batch.keep() + open.drafted.unwrap_or_default().0) as u64;
            self.contents.last_commit = open.commit.map(|commit| commit.time);
        }
        open.drafted.is_some() || self.batch.is_full()
    }

    /// Leaves the open transaction out, and waits until all before it are in the graph.
    pub fn reject(&mut self, is_checkpoint_due: bool) -> Result<()> {
        if self.open.drafted.is_some() {
            self.sink.roll_back()?;
        } else if self.has_unsent() || is_checkpoint_due {
            self.send(0)?;
        }
        self.sink.finish()
    }

    pub fn has_unsent(&self) -> bool {
        self.contents.transactions > 0
    }

    pub fn send(&mut self, ticket: Ticket) -> Result<()> {
        let batch = self.batch.take();
        let contents = Contents {
            ticket,
            relation: self.relation_of(&batch),
            ..std::mem::take(&mut self.contents)
        };
        self.last_sent = Instant::now();
        self.sink.commit(&self.planner.clauses(&batch), self.read, contents)
    }

    /// Gives a table up to the next copy, and records that with the next commit.
    pub fn give_up(&mut self, table: usize) {
        let mut scope = self.planner.scope.clone();
        scope.exclude(self.model, table);
        self.ledger.mark_stale(self.model, &scope);
        self.sink.stage_ledger(self.ledger);
        self.planner.narrow(scope);
    }

    fn relation_of(&self, batch: &Batch) -> Option<u32> {
        batch.only_table().map(|table| self.model.tables[table].relation)
    }

    /// The table that a change of this leaf is to be applied to, if any.
    fn target(&mut self, leaf: u32) -> Option<usize> {
        let table = self.encoder.table_of(leaf)?;
        self.open.is_relevant = true;
        let is_wanted = self.planner.scope.tables[table] && !self.ignored.contains(&leaf);
        let open = &self.open;
        let is_settled = open.is_replay
            || open.objection.is_some()
            || open.failure.is_some()
            || open.spoils.contains(&table);
        (is_wanted && !is_settled).then_some(table)
    }

    fn change_of(
        &mut self,
        table: usize,
        event: &RowEvent,
    ) -> std::result::Result<Change, Refused> {
        if event.op != Op::Insert
            && !event.old.or(event.new).is_some_and(|tuple| self.encoder.is_identified(tuple))
        {
            // If the table has its identity back, a copy makes up for what the WAL left out.
            let has_it_back = self.model.tables[table].identifiable;
            return Err(if has_it_back {
                Refused::Altered
            } else {
                Refused::Because(Reason::MissingPrimaryKey)
            });
        }
        let old = event.old.map(|tuple| self.encoder.identity(tuple).cloned()).transpose()?;
        let new = event.new.map(|tuple| self.encoder.row(tuple).cloned()).transpose()?;
        Ok(match (event.op, old, new) {
            (Op::Insert, _, Some(new)) => Change::Insert(new),
            // Only the old tuple has a key that is TOASTed and unchanged.
            (Op::Update, Some(old), Some(new)) => {
                Change::Update { new: new.over(&old), old: Some(old) }
            }
            (Op::Update, None, Some(new)) => Change::Update { old: None, new },
            (Op::Delete, Some(old), _) => Change::Delete(old),
            _ => return Err(Refused::Altered),
        })
    }

    fn add(&mut self, table: usize, change: Change) {
        self.batch.add(table, self.model.tables[table].identity(), change);
        if self.batch.is_overflowing() {
            self.open.failure = self.draft().err();
        }
    }

    /// Sends what there is of the open transaction, in a session of its own.
    fn draft(&mut self) -> Result<()> {
        if self.has_unsent() {
            self.send(0)?;
        }
        let (rows, part) = (self.batch.keep(), self.batch.take());
        let (clauses, relation) = (self.planner.clauses(&part), self.relation_of(&part));
        let drafted = self.open.drafted.get_or_insert_default();
        *drafted = (
            drafted.0 + rows,
            drafted.1 + clauses.iter().map(|clause| clause.bytes()).sum::<usize>(),
        );
        if drafted.1 > limits::transaction_bytes() {
            return Err(Fault {
                relation,
                lsn: Some(self.open.end),
                ..Reason::TransactionTooLarge.into()
            });
        }
        faults::point("mirror_in_transaction");
        self.sink.draft(&clauses, self.open.end, Contents { relation, ..Contents::default() })
    }

    fn object(&mut self, table: usize, op: Op, reason: Reason) {
        let fault = Fault::from(reason).on(self.model.tables[table].relation).during(op);
        self.open.objection.get_or_insert(Fault { lsn: Some(self.open.end), ..fault });
    }
}

impl Listener for Intake<'_> {
    fn begin(&mut self, end: Lsn) {
        self.open = Open { end, is_replay: end <= self.gate, ..Open::default() };
    }

    fn row(&mut self, event: RowEvent) {
        self.open.changes_mappings |= event.relation == self.mappings;
        let Some(table) = self.target(event.relation) else { return };
        match self.change_of(table, &event) {
            Ok(change) => self.add(table, change),
            Err(Refused::Altered) => _ = self.open.spoils.insert(table),
            Err(Refused::Because(reason)) => self.object(table, event.op, reason),
        }
    }

    fn rewrite(&mut self, relation: u32) {
        if let Some(table) = self.target(relation) {
            self.open.spoils.insert(table);
        }
    }

    fn truncate(&mut self, relations: &[u32]) {
        let tables: BTreeSet<usize> =
            relations.iter().filter_map(|&leaf| self.encoder.table_of(leaf)).collect();
        for (index, table) in tables.into_iter().map(|index| (index, &self.model.tables[index])) {
            let is_whole = relations.contains(&table.relation);
            if is_whole
                && !table.mirrors_truncate
                && !self.open.is_replay
                && self.ledger.protects(table)
            {
                self.object(index, Op::Truncate, Reason::TruncateHalt);
            }
            let mut leaves = table
                .leaves
                .iter()
                .map(|leaf| leaf.relation)
                .filter(|leaf| relations.contains(leaf));
            match leaves.find_map(|leaf| self.target(leaf)) {
                Some(_) if is_whole => self.add(index, Change::Truncate),
                // The graph does not know which partition a row came from.
                Some(_) => _ = self.open.spoils.insert(index),
                None => {}
            }
        }
    }

    fn commit(&mut self, commit: Commit) {
        commit.unlogged.iter().for_each(|&leaf| self.rewrite(leaf));
        self.open.commit = Some(commit);
    }
}
