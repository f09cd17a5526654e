//! Why the mirror stopped. A [`Fault`] has no field that could hold a row's value or a secret, and it is all
//! that the log, the views and the mirror's errors are made from.

use crate::arcadedb::{self, Refusal};
use crate::pg::wal::Lsn;
use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub reason: Reason,
    pub relation: Option<u32>,
    pub op: Option<Op>,
    pub lsn: Option<Lsn>,
    pub cause: Option<Cause>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Arcadedb(Refusal),
    Sqlstate(ArrayString<5>),
    Panic,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Op {
    Insert,
    Update,
    Delete,
    Truncate,
    Copy,
}

/// What the worker does about a fault.
#[derive(Clone, Copy, PartialEq)]
pub enum Policy {
    /// Start again from the checkpoint at once; nothing is wrong.
    Restart,
    Retry,
    /// Retry, but only a person can mend it, so callers do not wait.
    Misconfigured,
    /// Halted for as long as a table's definition is unusable.
    Suspend,
    /// Halted until `ramal_resume` or `ramal_resync`.
    Halt,
}

macro_rules! reasons {
    ($($reason:ident: $policy:ident, $hint:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum Reason { $($reason,)* }

        impl Reason {
            fn policy(self) -> Policy {
                match self { $(Self::$reason => Policy::$policy,)* }
            }

            pub fn hint(self) -> &'static str {
                match self { $(Self::$reason => $hint,)* }
            }
        }
    };
}

reasons! {
    Interrupted: Restart, "The mirror starts again by itself.";

    SinkUnreachable: Retry, "Check that ArcadeDB is running at ramal.arcadedb_url. The mirror keeps trying.";
    SinkTimeout: Retry, "ArcadeDB does not answer. The mirror keeps trying, and waits longer each time.";
    RequestLost: Retry,
        "ArcadeDB answers, but a request or its reply was lost on the way. The mirror goes on with a new connection.";
    SinkUnavailable: Retry,
        "ArcadeDB, or whatever answers at ramal.arcadedb_url, did not take the request. The mirror keeps trying.";
    SinkLocked: Retry,
        "ArcadeDB locks an account for 30 seconds after five wrong passwords from any client. The mirror keeps trying; \
         to be independent of other clients, set ramal.arcadedb_token.";
    Fenced: Retry, "Another writer moved the checkpoint. The mirror reads it again and goes on from there.";
    SourceBusy: Retry, "Postgres refused a step for now; look the SQLSTATE up. The mirror keeps trying.";
    NoFreeWorker: Retry, "Raise max_worker_processes: the mirror needs one, and one more for each database.";

    NoFreeSlot: Misconfigured,
        "Raise max_replication_slots: each mirrored database needs one, and a second for a moment when a copy starts.";
    WalLevelTooLow: Misconfigured, "Set wal_level = logical, and restart Postgres.";
    UrlMissing: Misconfigured, "Set ramal.arcadedb_url, such as 'http://localhost:2480', and reload the configuration.";
    UrlInvalid: Misconfigured,
        "Set ramal.arcadedb_url to http://host:port or https://host:port, with no user or password in it.";
    SecretMissing: Misconfigured, "Set ramal.arcadedb_password, ramal.arcadedb_token or ramal.arcadedb_secret_file.";
    SecretFileUnreadable: Misconfigured,
        "ramal.arcadedb_secret_file must name a file that Postgres can read, with a password or a token on one line.";
    SettingInvalid: Misconfigured,
        "A ramal.arcadedb_* setting is too long, ramal.arcadedb_token has a character that no token has, \
         or ramal.arcadedb_database has one that ArcadeDB refuses.";
    CaFileUnreadable: Misconfigured,
        "ramal.arcadedb_ca_file must name a file of PEM certificates that Postgres can read.";
    SinkUntrusted: Misconfigured,
        "Check that ramal.arcadedb_url speaks https under the name in its certificate, \
         and put a private authority's certificate in ramal.arcadedb_ca_file.";

    TableUnusable: Suspend,
        "ramal.mirror_tables has a note on what to mend; or call ramal_unmirror(). The mirror then goes on by itself.";

    MissingPrimaryKey: Halt,
        "Give the table a primary key and REPLICA IDENTITY DEFAULT, then call ramal_resume(); or call ramal_unmirror().";
    TruncateHalt: Halt,
        "Call ramal_resync(relation) to accept this TRUNCATE. \
         To accept all, call ramal_mirror(relation, on_truncate => 'mirror') and ramal_resume().";
    TenantRequired: Halt, "Give the row a tenant or delete it, then call ramal_resync(relation).";
    UnsupportedValue: Halt,
        "A key is NaN, infinite, outside the years 1 to 9999, or over 16 kB. \
         Change or delete the row, then call ramal_resync(relation); or call ramal_unmirror(relation).";
    TransactionTooLarge: Halt,
        "Call ramal_resync(), which copies in small steps. First skip any column that takes a row past 64 MB.";
    SlotLost: Halt,
        "The replication slot is gone or invalid. If this server is the graph's source and no clone of it, \
         call ramal_resync(take_over => true).";
    CheckpointBehind: Halt, "The graph was restored from a backup. Call ramal_resync().";
    CheckpointAhead: Halt,
        "The graph has changes that this server has not, as after a restore. \
         To make it follow this server, call ramal_resync(take_over => true).";
    ForeignCheckpoint: Halt,
        "The graph belongs to another source. Set ramal.arcadedb_database to another and call ramal_resume(), \
         or overwrite this one with ramal_resync(take_over => true).";
    LabelInUse: Halt,
        "A type of this table or of its edges holds records that ramal did not write. \
         Pass another label to ramal_mirror() or ramal_mirror_edge(), or empty the type; then call ramal_resume().";
    SinkNotDurable: Halt,
        "As ArcadeDB's root, run ALTER DATABASE `arcadedb.txWalFlush` 1; then call ramal_resume().";
    SinkUnsupported: Halt, "Upgrade ArcadeDB to 26.10.2 or later, then call ramal_resume().";
    SinkDenied: Halt,
        "Check ramal.arcadedb_user and ramal.arcadedb_password, or ramal.arcadedb_token, and that the account may \
         create ramal.arcadedb_database or change its schema. Then call ramal_resume().";
    CheckpointTooNew: Halt, "A later release of ramal wrote this graph. Upgrade ramal, then call ramal_resume().";
    SinkFailed: Halt,
        "Look the request up in ArcadeDB's log. Call ramal_resume() to try again, or ramal_resync() to copy afresh.";
}

impl Reason {
    /// Whether this server may be a clone, so that overwriting the graph needs `take_over`.
    pub fn doubts_ownership(self) -> bool {
        matches!(self, Self::SlotLost | Self::CheckpointAhead | Self::ForeignCheckpoint)
    }
}

impl Fault {
    pub fn policy(&self) -> Policy {
        match self.reason {
            // No change was lost: the table has no key at all, and is copied once it has.
            Reason::MissingPrimaryKey if self.op.is_none() => Policy::Suspend,
            reason => reason.policy(),
        }
    }

    pub fn on(self, relation: u32) -> Self {
        Self { relation: Some(relation), ..self }
    }

    pub fn during(self, op: Op) -> Self {
        Self { op: Some(op), ..self }
    }

    /// From a Postgres error, or from a panic, without a look at its text.
    pub fn from_sqlstate(sqlstate: Option<&str>) -> Self {
        let reason = match sqlstate.unwrap_or_default() {
            "53400" => Reason::NoFreeSlot,
            // Among these, a slot that went or became invalid just now: the next attempt finds that out.
            "42704" | "55000" | "55006" | "55P03" => Reason::SourceBusy,
            "22021" | "22P05" => Reason::UnsupportedValue,
            // The slot's WAL has been removed.
            "58P01" => Reason::SlotLost,
            code if ["40", "53", "57", "58"].iter().any(|class| code.starts_with(class)) => {
                Reason::SourceBusy
            }
            _ => Reason::SinkFailed,
        };
        let cause =
            sqlstate.and_then(|code| code.parse().ok()).map_or(Cause::Panic, Cause::Sqlstate);
        Self { cause: Some(cause), ..reason.into() }
    }
}

impl From<Reason> for Fault {
    fn from(reason: Reason) -> Self {
        Self { reason, relation: None, op: None, lsn: None, cause: None }
    }
}

impl From<arcadedb::Error> for Fault {
    fn from(error: arcadedb::Error) -> Self {
        use arcadedb::Error::*;
        let refusal = if let Refused(refusal) = error { Some(refusal) } else { None };
        let reason = match error {
            BadUrl => Reason::UrlInvalid,
            BadCaFile => Reason::CaFileUnreadable,
            Untrusted => Reason::SinkUntrusted,
            Unreachable => Reason::SinkUnreachable,
            Timeout => Reason::SinkTimeout,
            LockedOut => Reason::SinkLocked,
            _ if error.is_passing() => Reason::SinkUnavailable,
            Refused(Refusal { status: 401 | 403, .. }) => Reason::SinkDenied,
            Refused(refusal)
                if refusal.status == 413 || &refusal.exception == "OutOfMemoryError" =>
            {
                Reason::TransactionTooLarge
            }
            _ => Reason::SinkFailed,
        };
        Self { cause: refusal.map(Cause::Arcadedb), ..reason.into() }
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Arcadedb(refusal) => refusal.fmt(formatter),
            Self::Sqlstate(code) => write!(formatter, "SQLSTATE {code}"),
            Self::Panic => formatter.write_str("a bug in ramal"),
        }
    }
}
