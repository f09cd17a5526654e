//! A table's rows in portions, and the records that the graph has for them.

use crate::arcadedb::{Body, Client, Rid};
use crate::mirror::decode::{Encoder, Snapshot};
use crate::mirror::fault::Result;
use crate::mirror::model::Model;
use crate::mirror::plan::{Row, Rows};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::BTreeMap;

/// The file of each leaf, as of the snapshot.
pub type Files = BTreeMap<u32, u32>;

pub struct Source<'a> {
    model: &'a Model,
    snapshot: &'a Snapshot,
    files: Files,
    encoder: Encoder<'a>,
}

impl<'a> Source<'a> {
    pub fn new(model: &'a Model, snapshot: &'a Snapshot, files: Files) -> Self {
        Self { model, snapshot, files, encoder: Encoder::new(model) }
    }

    /// Visits a table in portions that fit a request. With `keys_only`, rows have just what finds them.
    pub fn read(
        &mut self,
        index: usize,
        keys_only: bool,
        empty: &Rows,
        visit: &mut dyn FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        let mut rows = empty.clone();
        for leaf in &self.model.tables[index].leaves {
            self.read_leaf(leaf.relation, keys_only, &mut |row, _| {
                rows.push(row);
                if rows.is_full() {
                    visit(std::mem::replace(&mut rows, empty.clone()))
                } else {
                    Ok(())
                }
            })?;
        }
        if rows.is_empty() { Ok(()) } else { visit(rows) }
    }

    /// Visits what finds each row that has been written since the snapshot, even if it has gone again.
    pub fn read_later_keys(&mut self, index: usize, visit: &mut dyn FnMut(&Row)) -> Result<()> {
        self.model.tables[index].leaves.iter().try_for_each(|leaf| {
            self.snapshot.scan_later(leaf.relation, self.files[&leaf.relation], &mut |tuple| {
                // A key that is refused has not reached the graph.
                self.encoder.identity(tuple).into_iter().for_each(&mut *visit);
                Ok(())
            })
        })
    }

    /// Visits each row with its version.
    pub fn read_leaf(
        &mut self,
        leaf: u32,
        keys_only: bool,
        visit: &mut dyn FnMut(&Row, u64) -> Result<()>,
    ) -> Result<()> {
        self.snapshot.scan(leaf, self.files[&leaf], &mut |tuple| {
            let row =
                if keys_only { self.encoder.identity(tuple) } else { self.encoder.row(tuple) };
            visit(row?, tuple.version())
        })
    }
}

/// What [`Planner::locate`](crate::mirror::plan::Planner::locate) returns for a row.
#[derive(Deserialize)]
pub struct Found {
    pub position: usize,
    pub rid: Rid,
    pub foreign_properties: Vec<String>,
    pub values: Vec<Box<RawValue>>,
}

impl Found {
    pub fn query(client: &Client, queries: &[Body]) -> Result<Vec<Self>> {
        #[derive(Deserialize)]
        struct Reply {
            found: Found,
        }
        let mut all = Vec::new();
        for query in queries {
            all.extend(client.query::<Reply>(query, None)?.into_iter().map(|reply| reply.found));
        }
        Ok(all)
    }
}
