//! Following the WAL.
//!
//! A batch is sent as soon as ArcadeDB is free, so it is one transaction when the database is quiet, and grows
//! under load. The slot is confirmed only up to what ArcadeDB has committed.

mod intake;

use super::board::{Phase, Post};
use super::catalog;
use super::decode::{Position, Reader};
use super::fault::{Reason, Result};
use super::ledger::{Gap, Ledger};
use super::model::Model;
use super::plan::Scope;
use super::sink::Sink;
use crate::pg::wal::{self, Lsn};
use crate::pg::worker;
use intake::Intake;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How often the checkpoint, and the slot after it, move past WAL that holds nothing for the graph.
const ADVANCE_INTERVAL: Duration = Duration::from_secs(2);
/// How often it is written with nothing new at all, to learn whether the graph is still there.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);
/// The least time between flushes of asynchronous commits, whose authors chose not to pay for them.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);
const RECORDS_BETWEEN_CHORES: usize = 512;

pub struct Stream<'a> {
    // Before the reader, whose transactions it must not outlive.
    intake: Intake<'a>,
    reader: Reader,
    model: &'a Model,
    post: &'static Post,
    /// Up to here transactions go one by one, to find the one that ArcadeDB refused.
    suspect_until: Lsn,
    /// While following: the model has the DDL of every transaction before this one.
    horizon: Option<u32>,
    /// A copy is to come, and can take on any table that a transaction spoils.
    is_copy_due: bool,
    last_flush: Instant,
}

/// Why following stopped, before a transaction that it has not applied.
#[derive(PartialEq)]
pub enum Stop {
    ModelChanged,
    NeedsCopy,
}

impl<'a> Stream<'a> {
    /// `reader` is at the slot, which is at or before the sink's checkpoint.
    pub fn new(
        reader: Reader,
        model: &'a Model,
        sink: &'a mut Sink,
        ledger: &'a mut Ledger,
        post: &'static Post,
    ) -> Self {
        let intake = Intake::new(model, Scope::uniform(model, true), sink, ledger);
        Self {
            intake,
            reader,
            model,
            post,
            suspect_until: Lsn(0),
            horizon: None,
            is_copy_due: false,
            last_flush: Instant::now(),
        }
    }

    pub fn suspect_until(mut self, position: Lsn) -> Self {
        self.suspect_until = position;
        self.intake.planner.wary = self.intake.read.end < position;
        self
    }

    /// Applies all up to `position` to what is current, and returns what still is.
    pub fn drain(mut self, gap: &Gap, position: Lsn) -> Result<Scope> {
        self.leave_to_copy(gap);
        self.read_through(position)?;
        self.intake.send(0)?;
        self.intake.sink.finish()?;
        self.reader.confirm(self.intake.sink.durable());
        Ok(self.intake.planner.scope.clone())
    }

    /// Follows with what is current while a copy cannot begin, until `can_begin` or the model changes.
    pub fn bridge(mut self, gap: &Gap, horizon: u32, can_begin: impl Fn() -> bool) -> Result<()> {
        self.leave_to_copy(gap);
        self.horizon = Some(horizon);
        while !can_begin() {
            self.intake.sink.attend()?;
            if self.read_through(wal::flushed())?.is_some() {
                return Ok(());
            }
            self.send_if_due()?;
            self.intake.sink.sleep(FLUSH_INTERVAL);
        }
        self.intake.send(0)?;
        self.intake.sink.finish()
    }

    fn leave_to_copy(&mut self, gap: &Gap) {
        self.intake.planner.narrow(gap.current.clone());
        (self.intake.ignored, self.is_copy_due) = (gap.new_leaves.clone(), true);
    }

    fn send_if_due(&mut self) -> Result<()> {
        if self.intake.sink.is_idle()? && (self.intake.has_unsent() || self.is_checkpoint_due()) {
            self.intake.send(0)?;
        }
        self.reader.confirm(self.intake.sink.durable());
        Ok(())
    }

    /// `horizon` is that of the model's catalog. `caught_up` runs once the graph has the WAL that is there now.
    pub fn follow(mut self, horizon: u32, caught_up: impl FnOnce(&Sink)) -> Result<Stop> {
        self.horizon = Some(horizon);
        let (backlog, mut caught_up) = (wal::flushed(), Some(caught_up));
        // A write shows that the way is clear, even with nothing to apply.
        self.intake.sink.write(&[])?;
        self.intake.sink.finish()?;
        self.post.set_phase(Phase::Streaming);
        let (mut served, mut insisted) = (self.post.answered(), self.post.answered());
        loop {
            // Whoever holds a ticket flushed the WAL before taking it.
            let (ticket, limit) = (self.post.asked(), wal::flushed());
            self.intake.sink.attend()?;
            if let Some(stop) = self.read_through(limit)? {
                return Ok(stop);
            }
            if self.intake.sink.is_idle()? {
                self.reader.confirm(self.intake.sink.durable());
                self.reader.write_restart_point_if_due();
                // The checkpoint lags where the backlog ends in WAL that holds nothing for the graph.
                let has_all = !self.intake.has_unsent() || self.intake.sink.durable() >= backlog;
                if let Some(run) = caught_up.take_if(|_| has_all) {
                    run(self.intake.sink);
                }
                let is_insisted = ticket > served && self.post.insisted() > insisted;
                if self.intake.has_unsent() || is_insisted || self.is_checkpoint_due() {
                    self.intake.send(ticket)?;
                    insisted = ticket;
                } else {
                    self.post.note_progress(self.intake.read.end, None);
                    self.post.answer(ticket);
                }
                served = ticket;
            }
            self.reader.confirm(self.intake.sink.durable());
            self.sleep(limit)?;
        }
    }

    fn is_checkpoint_due(&self) -> bool {
        let has_moved = self.intake.read.end > self.intake.sink.position().end;
        self.intake.last_sent.elapsed()
            > if has_moved { ADVANCE_INTERVAL } else { HEARTBEAT_INTERVAL }
    }

    /// Since the last commit that was sent.
    fn has_passed_restart_point(&self) -> bool {
        let point = self.reader.restart_point();
        self.intake.sink.position().end < point && point <= self.intake.read.end
    }

    fn sleep(&mut self, read_through: Lsn) -> Result<()> {
        // While a write is under way, commits pile up for the next one without waking the worker.
        let is_free = self.intake.sink.is_idle()?;
        self.post.is_listening.store(is_free, SeqCst);
        let has_unflushed = is_free && self.post.last_commit() > wal::flushed();
        let has_work =
            is_free && (self.intake.has_unsent() || self.post.asked() > self.post.answered());
        if has_unflushed && self.last_flush.elapsed() >= FLUSH_INTERVAL {
            wal::flush(self.post.last_commit());
            self.last_flush = Instant::now();
        } else if !has_work && wal::flushed() == read_through {
            self.post.is_listening.store(is_free && !has_unflushed, SeqCst);
            self.intake.sink.sleep(if has_unflushed { FLUSH_INTERVAL } else { ADVANCE_INTERVAL });
        }
        self.post.is_listening.store(false, SeqCst);
        Ok(())
    }

    fn read_through(&mut self, limit: Lsn) -> Result<Option<Stop>> {
        // Someone has moved or replaced the slot since it was judged.
        if self.reader.confirmed() > self.intake.sink.position().end {
            return Err(Reason::Interrupted.into());
        }
        self.reader.allow(limit);
        for count in 1.. {
            let Some(position) = self.reader.advance(&mut self.intake) else { break };
            if self.intake.open.commit.is_none() {
                self.intake.pass(position);
            } else if let Some(stop) = self.end_transaction(position)? {
                return Ok(Some(stop));
            }
            if count % RECORDS_BETWEEN_CHORES == 0 {
                self.intake.sink.attend()?;
                self.send_if_due()?;
            }
        }
        Ok(None)
    }

    fn end_transaction(&mut self, position: Position) -> Result<Option<Stop>> {
        if self.intake.open.is_replay {
            let skipped = u64::from(self.intake.open.is_relevant);
            self.post.update(|details| details.transactions_skipped += skipped);
        } else if let Some(stop) = self.review()? {
            return Ok(Some(stop));
        }
        let planner = &self.intake.planner;
        let is_suspect = planner.wary && self.intake.open.is_relevant;
        if self.intake.accept(position) || is_suspect && self.intake.has_unsent() {
            self.intake.send(0)?;
        }
        self.intake.planner.wary = self.intake.read.end < self.suspect_until;
        Ok(None)
    }

    /// Decides whether the transaction that has just been decoded can be applied.
    fn review(&mut self) -> Result<Option<Stop>> {
        let open = &mut self.intake.open;
        let (objection, spoils) = (open.objection.take(), std::mem::take(&mut open.spoils));
        if let Some(fault) = open.failure {
            return Err(fault);
        }
        let stop = match self.has_model_changed(objection.is_some())? {
            true => Some(Stop::ModelChanged),
            false => (!self.is_copy_due && !spoils.is_empty()).then_some(Stop::NeedsCopy),
        };
        if stop.is_some() || objection.is_some() {
            self.intake.reject(self.has_passed_restart_point())?;
            self.reader.confirm(self.intake.sink.durable());
            return objection.filter(|_| stop != Some(Stop::ModelChanged)).map_or(Ok(stop), Err);
        }
        spoils.into_iter().for_each(|table| self.intake.give_up(table));
        Ok(None)
    }

    /// Looks at the catalogs as they are now, if the open transaction may have changed them, or `anyway`.
    fn has_model_changed(&mut self, anyway: bool) -> Result<bool> {
        let open = &self.intake.open;
        let (Some(commit), Some(horizon)) = (&open.commit, self.horizon) else { return Ok(false) };
        let is_watched =
            |relation: &u32| *relation == 0 || self.model.watched.binary_search(relation).is_ok();
        let is_unseen = || commit.xid.wrapping_sub(horizon) as i32 >= 0;
        if !anyway
            && !((open.changes_mappings || commit.altered.iter().any(is_watched)) && is_unseen())
        {
            return Ok(false);
        }
        while worker::is_running(commit.xid) {
            self.intake.sink.attend()?;
            self.intake.sink.sleep(Duration::from_millis(1));
        }
        let Some(catalog) = self.reader.in_the_present(catalog::if_installed) else {
            return Ok(true);
        };
        self.horizon = Some(catalog.horizon);
        Ok(Model::derive(&catalog) != *self.model)
    }
}
