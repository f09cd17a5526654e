//! The records that ramal keeps in the graph: the checkpoint, and the ledger beside it.

use crate::arcadedb::{Body, Client, Language};
use crate::mirror::decode::Position;
use crate::mirror::fault::{Reason, Result};
use crate::mirror::ledger::Ledger;
use crate::mirror::model::{CHECKPOINT, LEDGER};
use crate::pg::faults;
use crate::pg::wal::Lsn;
use serde::{Deserialize, Serialize};

/// Raised when older releases could no longer keep the graph right.
const FORMAT: u32 = 1;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Checkpoint {
    #[serde(flatten)]
    pub source: Source,
    #[serde(flatten)]
    pub progress: Progress,
    pub format: u32,
}

/// Whose graph this is.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Source {
    pub slot: String,
    pub system_identifier: String,
    /// Made up when the checkpoint is, and kept in the source too: clones share all the rest.
    pub lineage: String,
}

/// What each write changes.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The graph has every transaction that ends at or before this position.
    pub lsn: Lsn,
    /// No copy is under way.
    pub complete: bool,
    /// Different after each write.
    pub stamp: i64,
    pub record_start: Lsn,
    pub record_checksum: u32,
    pub timeline: u32,
    /// The release that wrote last.
    pub version: String,
}

impl Progress {
    pub fn position(&self) -> Position {
        Position { end: self.lsn, start: self.record_start, checksum: self.record_checksum }
    }

    pub(super) fn next(&self, position: Position, complete: bool, timeline: u32) -> Self {
        Self {
            lsn: position.end,
            complete,
            // Exact in any JSON parser.
            stamp: fastrand::i64(1..1 << 53),
            record_start: position.start,
            record_checksum: position.checksum,
            timeline,
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }
}

/// The start of each statement that commits: it goes on only if the checkpoint is still `$old`.
///
/// The write of the nonce comes first. It pins the record's version, so that of two racing writers that both
/// saw the old value, the second fails at its commit.
pub(super) fn fence() -> String {
    let test = if faults::switched_on("no_fence") {
        ""
    } else {
        "WHERE c.stamp = $old[0] AND c.lsn = $old[1]"
    };
    format!("MATCH (c:{CHECKPOINT}) SET c.nonce = $new.stamp WITH c {test} SET c += $new WITH c")
}

impl Checkpoint {
    pub fn new(source: Source) -> Self {
        Self {
            source,
            progress: Progress::default().next(Position::default(), false, 0),
            format: FORMAT,
        }
    }

    /// There is more than one only if someone else has written one.
    pub fn read_all(client: &Client) -> Result<Vec<Self>> {
        let found: Vec<Self> =
            client.query(&Body::new(Language::Sql, &format!("SELECT FROM {CHECKPOINT}")), None)?;
        if found.iter().any(|found| found.format > FORMAT) {
            Err(Reason::CheckpointTooNew.into())
        } else {
            Ok(found)
        }
    }

    /// In place of those with the lineages in `replaced`. The unique index refuses it beside any other, so of two
    /// sources one gets in, and a request that arrives after its retry changes nothing.
    pub fn create(&self, client: &Client, ledger: &Ledger, replaced: &[String]) -> Result<()> {
        let mut record = serde_json::to_value(self).expect("a checkpoint as JSON");
        record["singleton"] = true.into();
        let script = format!(
            "DELETE FROM {CHECKPOINT} WHERE ifnull(lineage, '') IN :replaced;
             INSERT INTO {CHECKPOINT} CONTENT :record; {}",
            ledger_script()
        );
        let body = bind_ledger(Body::new(Language::SqlScript, &script), ledger);
        let created = client.run(&body.bind("record", record).bind("replaced", replaced), None);
        created.map_err(|error| {
            if error.status() == Some(409) { Reason::Fenced.into() } else { error.into() }
        })
    }
}

pub fn create_types(client: &Client) -> Result<()> {
    let mut script = format!(
        "CREATE DOCUMENT TYPE {LEDGER} IF NOT EXISTS; CREATE VERTEX TYPE {CHECKPOINT} IF NOT EXISTS;"
    );
    for (property, data_type) in
        [("lsn", "LONG"), ("stamp", "LONG"), ("nonce", "LONG"), ("singleton", "BOOLEAN")]
    {
        script += &format!("CREATE PROPERTY {CHECKPOINT}.{property} IF NOT EXISTS {data_type};");
    }
    script += &format!("CREATE INDEX IF NOT EXISTS ON {CHECKPOINT} (singleton) UNIQUE");
    Ok(client.run(&Body::new(Language::SqlScript, &script), None)?)
}

pub fn read_ledger(client: &Client) -> Result<Ledger> {
    let rows: Vec<serde_json::Value> =
        client.query(&Body::new(Language::Sql, &format!("SELECT FROM {LEDGER}")), None)?;
    let content = rows.first().and_then(|row| row["content"].as_str());
    Ok(content.and_then(|content| serde_json::from_str(content).ok()).unwrap_or_default())
}

pub(super) fn write_ledger(ledger: &Ledger) -> Body {
    bind_ledger(Body::new(Language::SqlScript, &ledger_script()), ledger)
}

fn ledger_script() -> String {
    format!("DELETE FROM {LEDGER}; INSERT INTO {LEDGER} SET content = :ledger RETURN @rid")
}

fn bind_ledger(body: Body, ledger: &Ledger) -> Body {
    body.bind("ledger", serde_json::to_string(ledger).expect("a ledger as JSON"))
}

pub fn delete(client: &Client) -> Result<()> {
    Ok(client.run(
        &Body::new(Language::SqlScript, &format!("DELETE FROM {CHECKPOINT}; DELETE FROM {LEDGER}")),
        None,
    )?)
}
