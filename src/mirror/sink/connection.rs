//! The helper thread's side: a client, and the session that it has open.

use super::Checkpoint;
use super::turn::Turn;
use crate::arcadedb::Language::Cypher;
use crate::arcadedb::{Body, Client, Error, Session};
use crate::mirror::courier::Cargo;
use crate::mirror::fault::{Cause, Fault, Reason, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use std::time::Duration;

/// Pauses before a lone request is sent again. Anything longer is for the worker, which reports it.
const RESEND_AFTER: [Duration; 2] = [Duration::ZERO, Duration::from_millis(100)];

pub struct Connection {
    pub client: Client,
    session: Option<Session>,
    /// After a failed write, those queued behind it must not run.
    has_failed: bool,
}

impl Connection {
    pub fn new(client: Client) -> Self {
        Self { client, session: None, has_failed: false }
    }

    /// Runs statements in the open session, or in a new one, and commits nothing.
    pub fn draft(&mut self, bodies: &[Body]) -> Result<()> {
        self.unless_failed(|this| {
            if this.session.is_none() {
                this.session = Some(this.client.begin()?);
            }
            Ok(bodies.iter().try_for_each(|body| this.client.run(body, this.session.as_ref()))?)
        })
    }

    /// Commits `bodies` and all that was drafted together with `fenced`, which leaves `stamp` in the checkpoint.
    pub fn commit(&mut self, bodies: &[Body], fenced: &Body, stamp: i64) -> Result<()> {
        if self.session.is_none() && bodies.is_empty() {
            return self.unless_failed(|this| this.commit_alone(fenced, stamp));
        }
        self.draft(bodies)?;
        self.unless_failed(|this| {
            if this.client.command::<IgnoredAny>(fenced, this.session.as_ref())?.is_empty() {
                return Err(Reason::Fenced.into());
            }
            Ok(this.session.take().map_or(Ok(()), |session| this.client.commit(session))?)
        })
    }

    /// The same while another connection writes too: drafts at once, and commits in its turn.
    pub fn commit_in_turn(
        &mut self,
        turn: Option<Turn>,
        bodies: &[Body],
        fenced: &Body,
        stamp: i64,
    ) -> Result<()> {
        let drafted = self.draft(bodies);
        turn.map_or(Ok(()), |turn| turn.wait(|| self.idle()))?;
        match drafted.and_then(|()| self.commit(&[], fenced, stamp)) {
            // Both wrote a page that ArcadeDB cannot merge. The other now waits for this one.
            Err(Fault { cause: Some(Cause::Arcadedb(refusal)), .. })
                if &refusal.exception == "ConcurrentModificationException" =>
            {
                self.roll_back();
                self.commit(bodies, fenced, stamp)
            }
            outcome => outcome,
        }
    }

    /// Sending it twice is safe: the fence lets it through once, and the stamp tells whether it has been.
    fn commit_alone(&self, fenced: &Body, stamp: i64) -> Result<()> {
        let mut pauses = RESEND_AFTER.into_iter();
        loop {
            match self.client.command::<IgnoredAny>(fenced, None) {
                Ok(passed) if !passed.is_empty() => return Ok(()),
                Ok(_)
                    if Checkpoint::read_all(&self.client)?
                        .iter()
                        .any(|found| found.progress.stamp == stamp) =>
                {
                    return Ok(());
                }
                Ok(_) => return Err(Reason::Fenced.into()),
                Err(error) => {
                    let pause =
                        pauses.next().filter(|_| error.is_passing() && error != Error::Timeout);
                    std::thread::sleep(pause.ok_or(error)?);
                }
            }
        }
    }

    /// Sees what has been drafted.
    pub fn query<T: DeserializeOwned>(&mut self, body: &Body) -> Result<Vec<T>> {
        if self.has_failed {
            Err(Error::SessionExpired.into())
        } else {
            Ok(self.client.query(body, self.session.as_ref())?)
        }
    }

    pub fn roll_back(&mut self) {
        self.has_failed = false;
        self.session.take().into_iter().for_each(|session| self.client.roll_back(session));
    }

    fn unless_failed(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = if self.has_failed { Err(Error::SessionExpired.into()) } else { write(self) };
        self.has_failed = outcome.is_err();
        outcome
    }
}

impl Cargo for Connection {
    fn client(&mut self) -> &mut Client {
        &mut self.client
    }

    fn idle(&mut self) {
        if self.session.is_some() {
            _ = self.draft(&[Body::new(Cypher, "RETURN 1")]);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.roll_back();
    }
}
