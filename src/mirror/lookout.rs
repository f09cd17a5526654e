//! Tells a request that was lost on its way from one that is slow.
//!
//! While a request is overdue, a second connection asks ArcadeDB how many records it has written. A server that does
//! not answer is away or paused, and one whose count moves is at work: both are waited for. One that answers and
//! writes nothing does not have the request.

use super::courier::{Cargo, Courier, Receipt};
use super::fault::{Reason, Result};
use super::settings::Settings;
use crate::arcadedb::{Client, Outstanding, Pending};
use std::time::{Duration, Instant};

const PROBE_INTERVAL: Duration = Duration::from_millis(150);
const OVERDUE: Duration = Duration::from_millis(500);
/// A probe can be lost too.
const PROBE_PATIENCE: Duration = Duration::from_secs(1);
/// Parsing and committing write no record, so large requests get more time: several times what they take.
const BYTES_A_SECOND: f64 = 2e6;

pub struct Lookout {
    outstanding: Outstanding,
    settings: Settings,
    /// How long an ArcadeDB that answers may write nothing.
    pub grace: Duration,
    /// How long it may show no sign of work.
    pub patience: Duration,
    last_seen_working: Instant,
    /// Made when a request is first overdue.
    courier: Option<Courier<Client>>,
    probe: Option<Receipt<Sighting>>,
    last_probe: Instant,
    /// A few wrong passwords lock the account for all its clients, so one refusal ends the probing.
    is_denied: bool,
    /// The first of the probes in a row that found the same.
    still_since: Option<Sighting>,
}

#[derive(Clone, Copy)]
struct Sighting {
    request: Pending,
    /// `None` while the database does not exist.
    writes: Option<u64>,
    at: Instant,
}

impl Cargo for Client {
    fn client(&mut self) -> &mut Client {
        self
    }
}

impl Lookout {
    pub fn new(client: &Client, settings: &Settings, grace: Duration) -> Self {
        Self {
            outstanding: client.outstanding(),
            settings: settings.clone(),
            grace,
            patience: client.patience,
            last_seen_working: Instant::now(),
            courier: None,
            probe: None,
            last_probe: Instant::now(),
            is_denied: false,
            still_since: None,
        }
    }

    /// Fails once the request that is out has been lost, or has timed out. It never waits.
    pub fn look(&mut self) -> Result<()> {
        let Some(request) = self.outstanding.get().filter(|sent| sent.since.elapsed() > OVERDUE)
        else {
            return Ok(());
        };
        if let Some(outcome) = self.probe.as_ref().and_then(Receipt::collect) {
            self.probe = None;
            self.is_denied = outcome.is_err_and(|fault| fault.reason == Reason::SinkDenied);
            self.judge(outcome.ok().filter(|seen| seen.request == request))?;
        }
        if request.since.max(self.last_seen_working).elapsed() > self.patience {
            return Err(Reason::SinkTimeout.into());
        }
        if self.probe.is_none() && !self.is_denied && self.last_probe.elapsed() > PROBE_INTERVAL {
            self.send_probe(request)?;
        }
        Ok(())
    }

    fn judge(&mut self, seen: Option<Sighting>) -> Result<()> {
        match (self.still_since, seen) {
            (Some(first), Some(last))
                if (first.request, first.writes) == (last.request, last.writes) =>
            {
                let for_size = Duration::from_secs_f64(last.request.bytes as f64 / BYTES_A_SECOND);
                if last.at - first.at > self.grace + for_size {
                    return Err(Reason::RequestLost.into());
                }
            }
            (Some(first), Some(last)) if first.request == last.request => {
                (self.last_seen_working, self.still_since) = (last.at, seen);
            }
            _ => self.still_since = seen,
        }
        Ok(())
    }

    fn send_probe(&mut self, request: Pending) -> Result<()> {
        let courier = match &self.courier {
            Some(courier) => courier,
            None => {
                let Settings { address, credentials } = &self.settings;
                let client = Client::new(address, credentials, PROBE_PATIENCE)?;
                self.courier.insert(Courier::new(client, || Ok(()))?)
            }
        };
        self.last_probe = Instant::now();
        self.probe = Some(courier.submit(move |client| {
            Ok(Sighting { request, writes: client.records_written()?, at: Instant::now() })
        }));
        Ok(())
    }
}
