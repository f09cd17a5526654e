//! How a backend reaches the graph: at the worker's address, and with a token that can do less than its account.

use crate::arcadedb::{Address, Client, Credentials, Rights, Token};
use crate::mirror::board::Post;
use crate::mirror::courier::Courier;
use crate::mirror::decode::{self, TEXT_SETTINGS};
use crate::mirror::fault::{Fault, Reason, Result};
use crate::mirror::settings::Settings;
use crate::mirror::sink::{Connection, Sink};
use crate::mirror::{control, status, wait};
use crate::pg::{self, Code, settings};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::time::Duration;

/// A query ends when it is cancelled or `statement_timeout` is up; this only frees the thread left behind.
const PATIENCE: Duration = Duration::from_secs(24 * 3600);

pub type Line = Courier<Connection>;

thread_local! {
    /// The last line that was used to the end.
    static KEPT: Cell<Option<(Address, Credentials, Line)>> = const { Cell::new(None) };
}

#[derive(Serialize, Deserialize)]
pub struct Access {
    address: Address,
    reader: Credentials,
    drafter: Credentials,
}

impl Access {
    /// Waits for the graph to have the commits so far. Without a worker, this session's settings say where it is.
    pub fn after_commits() -> Self {
        let shared = wait::for_commits().map(|post| *post.access.lock());
        shared.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_else(|| {
            let settings = Settings::current(&control::database_name())
                .unwrap_or_else(|fault| status::explain(&fault).raise());
            Self {
                address: settings.address,
                reader: settings.credentials.clone(),
                drafter: settings.credentials,
            }
        })
    }

    /// After a fault, an error or a cancel the line is dropped, which rolls its session back.
    pub fn with_line<T>(&self, rights: Rights, body: impl FnOnce(&Line) -> Result<T>) -> Result<T> {
        let credentials = if let Rights::Read = rights { &self.reader } else { &self.drafter };
        let line = match KEPT
            .take()
            .filter(|(address, kept, _)| *address == self.address && kept == credentials)
        {
            Some((.., line)) => line,
            None => Courier::new(
                Connection::new(Client::new(&self.address, credentials, PATIENCE)?),
                || Ok(()),
            )?,
        };
        let result = body(&line)?;
        KEPT.set(Some((self.address.clone(), credentials.clone(), line)));
        Ok(result)
    }
}

/// Runs code that encodes rows. Of its errors only those that are about no row keep their text.
pub fn contained<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = pg::subtransaction(|| {
        settings::scoped(|| {
            TEXT_SETTINGS.iter().for_each(|(name, value)| settings::set(name, value));
            body()
        })
    });
    outcome.unwrap_or_else(|caught| match decode::relation_in_hand() {
        Some(relation) if !caught.is_passing() => {
            Err(Fault::from_sqlstate(Some(&caught.sqlstate)).on(relation))
        }
        None if caught.sqlstate == Code::INTERNAL.0 => {
            Err(Fault::from_sqlstate(Some(&caught.sqlstate)))
        }
        _ => caught.rethrow(),
    })
}

/// The worker's tokens for backends: one that reads, and one for sessions that are rolled back.
#[derive(Default)]
pub struct Tokens([Option<Token>; 2]);

impl Tokens {
    /// Only root can make tokens. Any other account is used as it is.
    pub fn share(&mut self, sink: &mut Sink, settings: &Settings, post: &Post) -> Result<()> {
        let is_root =
            matches!(&settings.credentials, Credentials::Password { user, .. } if user == "root");
        for (token, rights) in self.0.iter_mut().zip([Rights::Read, Rights::Write]) {
            let known = token.clone();
            *token =
                sink.call(move |client| match is_root.then(|| client.token(rights, known)) {
                    Some(Err(error)) if error.is_passing() => Err(error.into()),
                    made => Ok(made.and_then(std::result::Result::ok)),
                })?;
        }
        let [reader, drafter] = self.0.clone().map(|token| {
            token.map_or(settings.credentials.clone(), |t| Credentials::Token(t.secret))
        });
        let json =
            serde_json::to_string(&Access { address: settings.address.clone(), reader, drafter });
        *post.access.lock() =
            json.ok().and_then(|json| json.parse().ok()).ok_or(Reason::SettingInvalid)?;
        Ok(())
    }
}
