//! A database's worker: it mirrors until a fault, and then retries, halts or leaves as the fault's policy says.

use super::admission::Graph;
use super::board::{self, Phase, Post};
use super::control::{self, Control};
use super::copy::{self, Copy};
use super::decode::{self, Reader, TEXT_SETTINGS, slot};
use super::fault::{Cause, Fault, Policy, Reason, Result};
use super::ledger::Ledger;
use super::model::{Flaw, Model};
use super::progress::{self, Progress};
use super::query::Tokens;
use super::settings::Settings;
use super::sink::{Sink, checkpoint};
use super::stream::{Stop, Stream};
use super::watch::{self, attend, guard_disk};
use super::{catalog, status};
use crate::pg::Oid;
use crate::pg::value::Timestamp;
use crate::pg::wal::{self, Lsn};
use crate::pg::worker::{self as process, transaction, worker_main};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long ArcadeDB may stay silent. It doubles after each timeout, as the request may just be large.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);
/// How long it may answer others and write nothing before a request counts as lost. It doubles after each loss.
const FIRST_GRACE: Duration = Duration::from_secs(2);
const LONGEST_PATIENCE: Duration = Duration::from_secs(3600);
/// The multiple of the patience that the stream waits while ArcadeDB writes. Not for ever: it may write for others.
const PATIENCE_WHILE_WORKING: u32 = 8;
/// How often an error that ArcadeDB does not call passing is met before it halts the mirror.
const STRIKES: u32 = 4;
/// A little longer than ArcadeDB locks an account.
const LOCKOUT: Duration = Duration::from_secs(31);

/// Whatever the database or the role has set.
const PINNED_SETTINGS: [(&str, &str); 8] = [
    ("ramal.branch", "main"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("synchronous_commit", "local"),
    ("exit_on_error", "off"),
    ("lock_timeout", "0"),
    ("transaction_timeout", "0"),
    ("max_parallel_workers_per_gather", "0"),
];

worker_main!(ramal_worker_main = main);

pub fn start(database: Oid) -> bool {
    process::start("ramal mirror", "ramal_worker_main", database)
}

fn main(database: Oid) {
    let (Some(post), me) = (board::find(database), process::pid()) else { return };
    process::on_exit(leave_post);
    let details = post.update(|details| {
        if details.pid == 0 && details.held_by == 0 {
            details.pid = me;
        }
    });
    if details.pid != me {
        return;
    }
    post.must_exit.store(false, SeqCst);
    post.worker.point_at_me();
    process::connect(database);
    post.update(|details| {
        (details.launches, details.launch_after) = (0, Timestamp::now().0 + 100_000)
    });
    PINNED_SETTINGS
        .iter()
        .chain(&TEXT_SETTINGS)
        .for_each(|(name, value)| process::pin_setting(name, value));
    decode::permit_plugin();

    // The boundary: no error or panic of the mirror gets past here with its text.
    if let Err(sqlstate) = process::contain(|| Worker::new(post).run()) {
        let fault = Fault {
            relation: decode::relation_in_hand(),
            ..Fault::from_sqlstate(sqlstate.as_deref())
        };
        post.update(|details| {
            details.launch_after = Timestamp::now().0 + LONGEST_PAUSE.as_micros() as i64
        });
        _ = process::contain(|| {
            report(post, fault, post.asked());
            guard_disk();
        });
    }
}

fn leave_post() {
    for (_, post) in board::posts().filter(|(_, post)| post.details().pid == process::pid()) {
        post.worker.clear();
        post.update(|details| (details.pid, details.is_awaiting_snapshot) = (0, false));
        post.changed.broadcast();
        progress::remove();
    }
    board::launcher().wake();
}

struct Worker {
    post: &'static Post,
    progress: Progress,
    tokens: Tokens,
    /// The model of the present attempt.
    model: Option<Model>,
    pause: Duration,
    patience: Duration,
    grace: Duration,
    strikes: u32,
    /// The end of the last write that ArcadeDB refused.
    suspect_until: Lsn,
    /// The settings that last got in, unless others have been tried since.
    accepted: Option<Settings>,
    /// When they were first refused after that.
    refused_at: Option<Instant>,
}

impl Worker {
    fn new(post: &'static Post) -> Self {
        let (progress, tokens, model, strikes, suspect_until, accepted, refused_at) =
            Default::default();
        Self {
            post,
            progress,
            tokens,
            model,
            pause: FIRST_PAUSE,
            patience: FIRST_PATIENCE,
            grace: FIRST_GRACE,
            strikes,
            suspect_until,
            accepted,
            refused_at,
        }
    }

    fn run(mut self) {
        let (post, database) = (self.post, process::database());
        // Backends set these before they take a ticket, so each ticket read here is served with what they asked for.
        while let (ticket, false) = (post.asked(), post.must_exit.load(SeqCst)) {
            let summons = post.details().summons;
            process::reload_settings(post.must_restart.swap(false, SeqCst));
            self.model = None;
            let outcome = match transaction(|| read_control(post)) {
                Some((Control { halt: Some(halt), .. }, _)) => {
                    post.set_fault(halt);
                    post.refuse(ticket);
                    guard_disk();
                    process::sleep(LONGEST_PAUSE, None);
                    continue;
                }
                Some((control, true)) => self.mirror(&control),
                Some((control, false)) => self.withdraw(control),
                None => {
                    slot::drop_if_exists(database);
                    Ok(())
                }
            };
            match outcome {
                Ok(()) if board::vacate(database, |details| details.summons == summons) => {
                    return progress::remove();
                }
                Ok(()) => {}
                Err(fault) => self.recover(fault, ticket),
            }
        }
    }

    fn reach(&mut self) -> Result<(Settings, Graph)> {
        let settings = watch::adopt_settings()?;
        self.accepted.take_if(|accepted| *accepted != settings);
        let graph = Graph::reach(&settings, self.patience, self.grace, attend)?;
        (self.accepted, self.refused_at) = (Some(settings.clone()), None);
        Ok((settings, graph))
    }

    /// Returns only with a fault.
    fn mirror(&mut self, control: &Control) -> Result<()> {
        if !wal::is_logical() {
            return Err(Reason::WalLevelTooLow.into());
        }
        if !slot::are_allowed() {
            return Err(Reason::NoFreeSlot.into());
        }
        let (settings, graph) = self.reach()?;
        let (mut sink, mut ledger) = graph.admit(control, self.post)?;
        self.post.update(|details| {
            details.applied = Some(sink.durable()).filter(|&applied| applied > Lsn(0))
        });
        self.tokens.share(&mut sink, &settings, self.post)?;
        let mut needs_copy = false;
        loop {
            let catalog = catalog::if_installed()
                .filter(|catalog| !catalog.tables.is_empty())
                .ok_or(Reason::Interrupted)?;
            let model = Model::derive(&catalog);
            self.model = Some(model.clone());
            refuse_flaws(&model, &mut sink, &mut ledger)?;
            let gap = ledger.gap(&model, &sink.call(|client| Ok(client.schema()?))?);
            self.progress.begin(&model, &gap.current.tables);
            let (post, suspect_until) = (self.post, self.suspect_until);
            if std::mem::take(&mut needs_copy)
                || ledger.afresh
                || !sink.complete
                || !gap.is_closed()
            {
                // A retry that gets no further than the last one is no news.
                post.update(|details| {
                    details.phase =
                        if details.fault.is_some() { details.phase } else { Phase::Copying }
                });
                let (sink, ledger, progress, model) =
                    (&mut sink, &mut ledger, &mut self.progress, &mut self.model);
                // Its DDL and its reads can take long without a write, and a false alarm would start it over.
                let lookout = sink.set_lookout(None);
                sink.set_patience(self.patience);
                Copy { sink, ledger, progress, post, suspect_until, model }.run()?;
                sink.set_lookout(lookout);
            } else {
                sink.set_patience(self.patience * PATIENCE_WHILE_WORKING);
                let stream =
                    Stream::new(transaction(Reader::open), &model, &mut sink, &mut ledger, post);
                let start = post.details().applied;
                let stopped = stream
                    .suspect_until(suspect_until)
                    .follow(catalog.horizon, |sink| self.shorten_waits(sink));
                if post.details().applied > start.max(Some(suspect_until)) {
                    (self.patience, self.grace) = (FIRST_PATIENCE, FIRST_GRACE);
                    (self.pause, self.strikes) = (FIRST_PAUSE, 0);
                }
                needs_copy = stopped? == Stop::NeedsCopy;
            }
        }
    }

    /// The request that they were doubled for has got through.
    fn shorten_waits(&mut self, sink: &Sink) {
        (self.patience, self.grace) = (FIRST_PATIENCE, FIRST_GRACE);
        sink.set_patience(self.patience * PATIENCE_WHILE_WORKING);
        if let Some(mut lookout) = sink.set_lookout(None) {
            (lookout.patience, lookout.grace) = (self.patience, self.grace);
            sink.set_lookout(Some(lookout));
        }
    }

    /// With nothing left to mirror: gives up the slot at once, and clears the graph when it can be reached.
    fn withdraw(&mut self, mut control: Control) -> Result<()> {
        let database = process::database();
        if slot::state(database).is_some_and(|slot| slot.is_valid) {
            control.released_at = Some(wal::flushed());
            transaction(|| control::release(wal::flushed()));
        }
        slot::drop_if_exists(database);
        if control.lineage.is_none() {
            return Ok(());
        }
        if let Some((mut sink, mut ledger)) = self.reach()?.1.admit_if_own(&control, self.post) {
            sink.set_lookout(None);
            ledger.start_afresh();
            sink.complete = false;
            sink.stage_ledger(&ledger);
            sink.write(&[])?;
            let schema = sink.call(|client| Ok(client.schema()?))?;
            for found in ledger.types.keys().filter_map(|name| schema.get(name)) {
                copy::remove_type(&mut sink, found)?;
            }
            sink.call(checkpoint::delete)?;
        }
        transaction(|| (control::forget_lineage(), control::clear_requests()));
        Ok(())
    }

    fn recover(&mut self, mut fault: Fault, ticket: board::Ticket) {
        if fault.policy() == Policy::Restart || fault.policy() == Policy::Halt && self.is_outdated()
        {
            return guard_disk();
        }
        if let Some(end) = self.end_of_possible_lockout(&fault) {
            report(self.post, Fault { reason: Reason::SinkLocked, ..fault }, ticket);
            // If the password is wrong after all, more tries would lock the account for its other clients.
            while Instant::now() < end && !watch::is_superseded(self.post) {
                guard_disk();
                process::sleep(LONGEST_PAUSE, None);
            }
            return;
        }
        match fault.reason {
            Reason::SinkTimeout => self.patience = LONGEST_PATIENCE.min(self.patience * 2),
            Reason::RequestLost => self.grace = LONGEST_PATIENCE.min(self.grace * 2),
            _ => {}
        }
        // ArcadeDB gives passing and permanent errors one status, and a write holds many transactions.
        if matches!(fault.cause, Some(Cause::Arcadedb(_)))
            && [Reason::SinkFailed, Reason::TransactionTooLarge].contains(&fault.reason)
        {
            self.suspect_until = self.suspect_until.max(fault.lsn.unwrap_or_default());
            self.strikes = (self.strikes + 1) % STRIKES;
            if self.strikes != 0 {
                fault.reason = Reason::SinkUnavailable;
            }
        }
        report(self.post, fault, ticket);
        guard_disk();
        if fault.policy() != Policy::Halt {
            process::sleep(self.pause, None);
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
    }

    /// A password that has worked counts as wrong only if it is still refused when a lockout would be over.
    fn end_of_possible_lockout(&mut self, fault: &Fault) -> Option<Instant> {
        let is_in_doubt = self.accepted.is_some()
            && matches!(fault.cause, Some(Cause::Arcadedb(refusal)) if refusal.may_be_lockout);
        is_in_doubt
            .then(|| *self.refused_at.get_or_insert_with(Instant::now) + LOCKOUT)
            .filter(|&end| Instant::now() < end)
    }

    /// Whether what led to a halt has been changed since the attempt began.
    fn is_outdated(&self) -> bool {
        let model_now = || catalog::if_installed().map(|catalog| Model::derive(&catalog));
        watch::is_superseded(self.post) || self.model.is_some() && self.model != model_now()
    }
}

/// `None` without the extension. Also tells whether anything is mapped.
fn read_control(post: &Post) -> Option<(Control, bool)> {
    control::extension()?;
    if let Some(position) = post.details().released_at {
        control::release(position);
        post.update(|details| details.released_at = None);
    }
    Some((control::read(), control::has_mappings()))
}

fn refuse_flaws(model: &Model, sink: &mut Sink, ledger: &mut Ledger) -> Result<()> {
    let Some((relation, flaw)) = model.flawed.first() else { return Ok(()) };
    let before = ledger.clone();
    model.flawed.iter().for_each(|(relation, _)| ledger.mark_relation_stale(*relation));
    if *ledger != before {
        sink.stage_ledger(ledger);
        sink.write(&[])?;
        sink.finish()?;
    }
    Err(Fault::from(if *flaw == Flaw::NoKey {
        Reason::MissingPrimaryKey
    } else {
        Reason::TableUnusable
    })
    .on(*relation))
}

fn report(post: &Post, fault: Fault, ticket: board::Ticket) {
    let is_news = post.details().fault.is_none_or(|known| known.reason != fault.reason);
    transaction(|| {
        if fault.policy() == Policy::Halt && control::extension().is_some() {
            control::halt(&fault);
        }
        if is_news {
            status::explain(&fault).warn();
        }
    });
    post.set_fault(fault);
    if fault.policy() != Policy::Retry {
        post.refuse(ticket);
    }
}
