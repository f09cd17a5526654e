//! Writing to the graph. Every commit moves the checkpoint in the same ArcadeDB transaction, behind its fence.
//!
//! Requests are built here and sent by a helper thread, so the next is ready when one returns.

pub mod checkpoint;
mod connection;
mod requests;
mod turn;

pub use checkpoint::Checkpoint;
pub use connection::Connection;
pub use requests::drafts;

use super::board::{Post, Ticket};
use super::courier::{ATTEND_INTERVAL, Courier, Receipt};
use super::decode::Position;
use super::fault::{Fault, Result};
use super::ledger::Ledger;
use super::lookout::Lookout;
use super::plan::Clause;
use crate::arcadedb::{Body, Client};
use crate::pg::faults;
use crate::pg::value::Timestamp;
use crate::pg::wal::{self, Lsn};
use checkpoint::Progress;
use std::collections::VecDeque;
use std::time::Duration;
use turn::Turn;

/// One on the wire, and one ready.
const MAX_FLIGHTS: usize = 2;

/// What a write holds, for the counters and for a fault's report.
#[derive(Clone, Copy, Default)]
pub struct Contents {
    pub transactions: u64,
    pub rows: u64,
    pub last_commit: Option<Timestamp>,
    pub relation: Option<u32>,
    /// Answered once the write is durable.
    pub ticket: Ticket,
}

struct Flight {
    receipt: Receipt<()>,
    lsn: Lsn,
    commits: bool,
    is_on_second: bool,
    contents: Contents,
}

pub struct Sink {
    courier: Courier<Connection>,
    /// For every other insert of a copy.
    second: Option<Courier<Connection>>,
    /// Follows the last insert, unless another kind of write has come since.
    turn: Option<Turn>,
    post: &'static Post,
    /// As it will be when all that was sent has committed.
    progress: Progress,
    durable: Lsn,
    /// Goes into the checkpoint with the next commit.
    pub complete: bool,
    staged: Vec<Body>,
    flights: VecDeque<Flight>,
}

impl Sink {
    pub fn new(courier: Courier<Connection>, post: &'static Post, progress: Progress) -> Self {
        let (durable, complete) = (progress.lsn, progress.complete);
        Self {
            courier,
            second: None,
            turn: None,
            post,
            progress,
            durable,
            complete,
            staged: Vec::new(),
            flights: VecDeque::new(),
        }
    }

    /// Of the last commit that was sent.
    pub fn position(&self) -> Position {
        self.progress.position()
    }

    pub fn durable(&self) -> Lsn {
        self.durable
    }

    /// Adds a statement to the next commit.
    pub fn stage(&mut self, body: Body) {
        self.staged.push(body);
    }

    pub fn stage_ledger(&mut self, ledger: &Ledger) {
        self.stage(checkpoint::write_ledger(ledger));
    }

    /// Sends a part of the transaction that ends at `lsn`, to be committed later.
    pub fn draft(&mut self, clauses: &[Clause], lsn: Lsn, contents: Contents) -> Result<()> {
        let bodies = drafts(clauses);
        self.make_room_for_one()?;
        let receipt = self.courier.submit(move |connection| connection.draft(&bodies));
        let flight = Flight { receipt, lsn, commits: false, is_on_second: false, contents };
        self.flights.push_back(flight);
        Ok(())
    }

    pub fn roll_back(&mut self) -> Result<()> {
        self.finish()?;
        self.courier.call(|connection| {
            connection.roll_back();
            Ok(())
        })
    }

    /// Sends these clauses, with all that was drafted or staged, and moves the checkpoint to `position`.
    pub fn commit(
        &mut self,
        clauses: &[Clause],
        position: Position,
        contents: Contents,
    ) -> Result<()> {
        let mut groups = requests::groups(clauses);
        let (fenced, next) = self.fence(groups.pop().unwrap_or_default(), position);
        let mut bodies = std::mem::take(&mut self.staged);
        bodies.extend(requests::unfenced(&groups));
        self.make_room_for_one()?;
        faults::point("mirror_before_commit");
        let stamp = next.stamp;
        let receipt =
            self.courier.submit(move |connection| connection.commit(&bodies, &fenced, stamp));
        let flight =
            Flight { receipt, lsn: next.lsn, commits: true, is_on_second: false, contents };
        self.flights.push_back(flight);
        self.progress = next;
        Ok(())
    }

    /// Like `write`, for new records that need nothing from the insert before. Two connections take turns, so that
    /// ArcadeDB makes the records of one while it commits, and indexes, those of the other.
    pub fn insert(&mut self, clause: Clause) -> Result<()> {
        let is_on_second =
            self.turn.is_some() && self.flights.back().is_some_and(|last| !last.is_on_second);
        if is_on_second && self.second.is_none() {
            let client = self.courier.call(|connection| Ok(connection.client.clone()))?;
            self.second = Some(self.courier.beside(Connection::new(client))?);
        }
        self.staged.extend(drafts(&[clause]));
        let bodies = std::mem::take(&mut self.staged);
        let (fenced, next) = self.fence(&[], self.position());
        self.make_room(2 * MAX_FLIGHTS - 1)?;
        faults::point("mirror_before_commit");
        let (baton, following) = turn::next();
        let (turn, stamp) = (self.turn.replace(following), next.stamp);
        let receipt = self.courier_of(is_on_second).submit(move |connection| {
            connection.commit_in_turn(turn, &bodies, &fenced, stamp).map(|()| baton.pass())
        });
        let (lsn, contents) = (next.lsn, Contents::default());
        self.flights.push_back(Flight { receipt, lsn, commits: true, is_on_second, contents });
        self.progress = next;
        Ok(())
    }

    /// The statement that runs `clauses` and moves the checkpoint to `position`, and the checkpoint after it.
    fn fence(&self, clauses: &[Clause], position: Position) -> (Body, Progress) {
        let next = self.progress.next(position, self.complete, wal::timeline());
        let fenced = requests::body(&checkpoint::fence(), clauses);
        (fenced.bind("old", (self.progress.stamp, self.progress.lsn)).bind("new", &next), next)
    }

    /// A commit that leaves the checkpoint's position as it is.
    pub fn write(&mut self, clauses: &[Clause]) -> Result<()> {
        self.commit(clauses, self.position(), Contents::default())
    }

    /// Takes note of the writes that have returned, and tells whether all have.
    pub fn is_idle(&mut self) -> Result<bool> {
        while let Some(outcome) = self.flights.front().and_then(|flight| flight.receipt.collect()) {
            self.land(outcome)?;
        }
        Ok(self.flights.is_empty())
    }

    pub fn finish(&mut self) -> Result<()> {
        self.make_room(0)
    }

    /// Runs once all writes have returned.
    pub fn call<T: Send + 'static>(
        &mut self,
        job: impl FnOnce(&Client) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.finish()?;
        self.courier.call(|connection| job(&connection.client))
    }

    /// Until a write returns or the worker is woken.
    pub fn sleep(&self, longest: Duration) {
        let is_waiting = !self.flights.is_empty();
        self.courier.sleep(if is_waiting { longest.min(ATTEND_INTERVAL) } else { longest });
    }

    /// For the requests from here on.
    pub fn set_patience(&self, patience: Duration) {
        for courier in self.second.iter().chain([&self.courier]) {
            courier.submit(move |connection| {
                connection.client.patience = patience;
                Ok(())
            });
        }
    }

    /// Returns the one that it had.
    pub fn set_lookout(&self, lookout: Option<Box<Lookout>>) -> Option<Box<Lookout>> {
        self.courier.set_lookout(lookout)
    }

    pub fn attend(&self) -> Result<()> {
        self.courier.attend()
    }

    fn courier_of(&self, is_on_second: bool) -> &Courier<Connection> {
        self.second.as_ref().filter(|_| is_on_second).unwrap_or(&self.courier)
    }

    /// On the first connection, which does not wait for the second by itself.
    fn make_room_for_one(&mut self) -> Result<()> {
        let follows_inserts = self.turn.take().is_some();
        self.make_room(if follows_inserts { 0 } else { MAX_FLIGHTS - 1 })
    }

    fn make_room(&mut self, flights: usize) -> Result<()> {
        while self.flights.len() > flights {
            let Flight { receipt, is_on_second, .. } = &self.flights[0];
            let outcome = self.courier_of(*is_on_second).wait(receipt);
            self.land(outcome)?;
        }
        Ok(())
    }

    fn land(&mut self, outcome: Result<()>) -> Result<()> {
        let Some(Flight { lsn, commits, contents, .. }) = self.flights.pop_front() else {
            return outcome;
        };
        outcome.map_err(|fault| Fault { lsn: Some(lsn), relation: contents.relation, ..fault })?;
        if commits {
            faults::point("mirror_after_apply");
            self.durable = lsn;
            self.post.update(|details| {
                details.applied = Some(lsn);
                details.transactions_applied += contents.transactions;
                details.rows_applied += contents.rows;
            });
            if self.complete {
                self.post.note_progress(lsn, contents.last_commit);
            }
            self.post.answer(contents.ticket);
        }
        Ok(())
    }
}
