//! Connecting to the graph, and deciding whether this database may write to it, and from where.

use super::board::Post;
use super::control::{self, Control};
use super::courier::Courier;
use super::decode::slot;
use super::fault::{Fault, Reason, Result};
use super::ledger::Ledger;
use super::lookout::Lookout;
use super::model::{CHECKPOINT, LEDGER};
use super::settings::Settings;
use super::sink::checkpoint::{self, Source};
use super::sink::{Checkpoint, Connection, Sink};
use crate::arcadedb::{Client, Error};
use crate::pg::{wal, worker};
use std::time::Duration;

/// Releases before 26.10 do not say whether a session's commit took place, and 26.10.1 refuses sound transactions
/// for a duplicate key.
const OLDEST_ARCADEDB: [u32; 3] = [26, 10, 2];

/// A graph that has been reached and read, and not yet written to.
pub struct Graph {
    courier: Courier<Connection>,
    checkpoints: Vec<Checkpoint>,
    ledger: Ledger,
}

impl Graph {
    pub fn reach(
        settings: &Settings,
        patience: Duration,
        grace: Duration,
        attend: fn() -> Result<()>,
    ) -> Result<Self> {
        let client = Client::new(&settings.address, &settings.credentials, patience)?;
        let lookout = Lookout::new(&client, settings, grace);
        let courier = Courier::new(Connection::new(client), attend)?;
        courier.set_lookout(Some(Box::new(lookout)));
        let (checkpoints, ledger) = courier.call(|connection| {
            prepare(&connection.client)?;
            Ok((
                Checkpoint::read_all(&connection.client)?,
                checkpoint::read_ledger(&connection.client)?,
            ))
        })?;
        Ok(Self { courier, checkpoints, ledger })
    }

    /// Lets the worker in, to go on from the checkpoint or to start afresh as the ledger says.
    pub fn admit(mut self, control: &Control, post: &'static Post) -> Result<(Sink, Ledger)> {
        let verdict = self.judge(control);
        let is_own = verdict.is_ok() || verdict == Err(Reason::CheckpointBehind);
        let must_claim =
            self.checkpoints.is_empty() || control.resync && control.take_over && !is_own;
        if must_claim {
            self.claim(control)?;
        } else if !(control.resync && is_own) {
            verdict.map_err(|reason| Fault {
                lsn: Some(self.checkpoints[0].progress.lsn),
                ..reason.into()
            })?;
        }
        if must_claim || control.is_claiming {
            worker::transaction(control::confirm_claim);
        }
        let (mut sink, mut ledger) = self.into_sink(post);
        if control.resync || control.released_at.is_some() {
            ledger.start_afresh();
            sink.complete = false;
            sink.stage_ledger(&ledger);
            sink.write(&[])?;
            sink.finish()?;
            worker::transaction(control::clear_requests);
        }
        Ok((sink, ledger))
    }

    /// For removing what this database wrote; `None` if the graph is not its own.
    pub fn admit_if_own(self, control: &Control, post: &'static Post) -> Option<(Sink, Ledger)> {
        self.judge(control).is_ok().then(|| self.into_sink(post))
    }

    fn into_sink(mut self, post: &'static Post) -> (Sink, Ledger) {
        (Sink::new(self.courier, post, self.checkpoints.swap_remove(0).progress), self.ledger)
    }

    /// Whether this server's history has the checkpoint, and its slot all that came after.
    fn judge(&self, control: &Control) -> std::result::Result<(), Reason> {
        let source = control.lineage.clone().map(source);
        let [checkpoint] = self.checkpoints.as_slice() else {
            return Err(Reason::ForeignCheckpoint);
        };
        if source.as_ref() != Some(&checkpoint.source) {
            return Err(Reason::ForeignCheckpoint);
        }
        let position = checkpoint.progress.position();
        if self.ledger.afresh
            || control.released_at.is_some_and(|released| position.end <= released)
        {
            return Ok(());
        }
        match slot::state(worker::database())
            .filter(|slot| slot.is_valid)
            .ok_or(Reason::SlotLost)?
        {
            slot if position.end < slot.confirmed => Err(Reason::CheckpointBehind),
            slot if !slot.is_ours => Err(Reason::SlotLost),
            slot if position.end > slot.confirmed && !position.is_in_wal(slot.restart) => {
                Err(Reason::CheckpointAhead)
            }
            _ => Ok(()),
        }
    }

    /// Writes a new checkpoint in place of those that were read.
    fn claim(&mut self, control: &Control) -> Result<()> {
        // An earlier claim may still land, also from before a crash, so this one must be the same.
        let earlier = control.lineage.clone().filter(|_| control.is_claiming);
        let lineage = earlier.unwrap_or_else(|| format!("{:032x}", fastrand::u128(..)));
        worker::transaction(|| control::begin_claim(&lineage));
        self.ledger.start_afresh();
        let (checkpoint, ledger) = (Checkpoint::new(source(lineage)), self.ledger.clone());
        let found = std::mem::replace(&mut self.checkpoints, vec![checkpoint.clone()]);
        let replaced: Vec<_> = found.into_iter().map(|found| found.source.lineage).collect();
        self.courier
            .call(move |connection| checkpoint.create(&connection.client, &ledger, &replaced))
    }
}

fn source(lineage: String) -> Source {
    Source {
        slot: slot::name(worker::database()),
        system_identifier: wal::system_identifier().to_string(),
        lineage,
    }
}

fn prepare(client: &Client) -> Result<()> {
    if client.version()? < OLDEST_ARCADEDB {
        return Err(Reason::SinkUnsupported.into());
    }
    if !client.database_exists()? {
        let is_bad_name =
            |error: &Error| error.status() == Some(400) && client.database_exists() == Ok(false);
        client.create_database().map_err(|e| {
            if is_bad_name(&e) { Reason::SettingInvalid.into() } else { Fault::from(e) }
        })?;
    }
    let settings = client.settings()?;
    // Tries a change; whether the account may make it shows in the result.
    let try_set = |name: &str, value: serde_json::Value| match client.set(name, &value) {
        Err(error) if !error.is_passing() => Ok(false),
        outcome => outcome.map(|()| true),
    };
    const SYNC: &str = "arcadedb.txWalFlush";
    if settings[SYNC].as_u64().unwrap_or(0) == 0 && !try_set(SYNC, 1.into())? {
        return Err(Reason::SinkNotDurable.into());
    }
    // No right that a token can lack covers the fetching of URLs.
    for source in
        ["arcadedb.opencypher.loadCsv.allowRemoteUrls", "arcadedb.opencypher.loadCsv.allowFileUrls"]
    {
        if settings[source] != false {
            try_set(source, false.into())?;
        }
    }
    let schema = client.schema()?;
    let is_ready = schema.contains_key(LEDGER)
        && schema.get(CHECKPOINT).is_some_and(|found| !found.indexes.is_empty());
    if is_ready { Ok(()) } else { checkpoint::create_types(client) }
}
