//! How far each table is, for `ramal.mirror_tables`.
//!
//! A copy runs in one long read-only transaction, and shared memory has no room for any number of tables,
//! so the worker keeps this in a file among Postgres's temporary statistics.

use super::model::{Model, Table};
use crate::pg::worker;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Pending,
    Copying,
    Streaming,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Entry {
    /// Of the table as the worker knows it. A backend that sees another takes the table for pending.
    pub version: (u64, i64),
    pub stage: Stage,
    pub rows_copied: Option<u64>,
}

#[derive(Default)]
pub struct Progress {
    tables: BTreeMap<u32, Entry>,
    written: Option<Instant>,
}

pub fn version_of(table: &Table) -> (u64, i64) {
    (table.signature, table.generation)
}

fn path() -> String {
    format!("pg_stat_tmp/ramal_{}.json", worker::database().to_u32())
}

/// By relation.
pub fn read() -> BTreeMap<u32, Entry> {
    std::fs::read(path())
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok())
        .unwrap_or_default()
}

pub fn remove() {
    _ = std::fs::remove_file(path());
}

impl Progress {
    pub fn begin(&mut self, model: &Model, current: &[bool]) {
        let entry = |table: &Table, &is_current: &bool| Entry {
            version: version_of(table),
            stage: if is_current { Stage::Streaming } else { Stage::Pending },
            rows_copied: self
                .tables
                .get(&table.relation)
                .filter(|_| is_current)
                .and_then(|entry| entry.rows_copied),
        };
        self.tables = model
            .tables
            .iter()
            .zip(current)
            .map(|(table, is)| (table.relation, entry(table, is)))
            .collect();
        self.write();
    }

    pub fn note(&mut self, table: &Table, stage: Stage, rows: u64) {
        self.tables.insert(
            table.relation,
            Entry { version: version_of(table), stage, rows_copied: Some(rows) },
        );
        if self.written.is_none_or(|written| written.elapsed() > INTERVAL) {
            self.write();
        }
    }

    /// A full disk costs the view its news, and the mirror nothing.
    fn write(&mut self) {
        let (json, draft) =
            (serde_json::to_vec(&self.tables).expect("progress as JSON"), path() + ".new");
        _ = std::fs::write(&draft, json).and_then(|()| std::fs::rename(&draft, path()));
        self.written = Some(Instant::now());
    }
}
