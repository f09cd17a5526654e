//! What the graph holds, as written in the graph itself: which types are ramal's, and which are up to date.
//! Comparing it with the model tells what must be copied, after DDL as after a crash. Plain Rust.

use super::fault::{Fault, Reason, Result};
use super::model::{Link, Model, Table};
use super::plan::{Layout, Scope};
use crate::arcadedb::Schema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The slot is to be made anew, and everything copied.
    pub afresh: bool,
    /// By type name.
    pub types: BTreeMap<String, TypeEntry>,
    /// By the child's type name, then the edge's.
    pub links: BTreeMap<String, BTreeMap<String, Option<u64>>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TypeEntry {
    /// The table, and how often it had been resynced, at the last finished copy.
    relation: u32,
    generation: i64,
    /// `None` while the records may differ from the rows.
    signature: Option<u64>,
    /// With their attachments.
    leaves: BTreeSet<(u32, u64)>,
}

/// How far the graph is from a model.
pub struct Gap {
    /// What is up to date.
    pub current: Scope,
    /// Partitions that have joined tables which are otherwise up to date.
    pub new_leaves: BTreeSet<u32>,
    /// Types and links that are no longer wanted.
    pub retired_types: Vec<String>,
    pub retired_links: Vec<(String, String)>,
}

impl Gap {
    pub fn is_closed(&self) -> bool {
        let is_current =
            self.current.tables.iter().chain(&self.current.links).all(|current| *current);
        is_current
            && self.new_leaves.is_empty()
            && self.retired_types.is_empty()
            && self.retired_links.is_empty()
    }
}

impl TypeEntry {
    fn of(table: &Table) -> Self {
        Self {
            relation: table.relation,
            generation: table.generation,
            signature: Some(table.signature),
            leaves: table.leaves.iter().map(|leaf| (leaf.relation, leaf.attachment)).collect(),
        }
    }

    /// Partitions may have been added since.
    fn holds(&self, table: &Table) -> bool {
        let now = Self::of(table);
        (self.relation, self.generation, self.signature)
            == (now.relation, now.generation, now.signature)
            && self.leaves.is_subset(&now.leaves)
    }
}

impl Ledger {
    /// Forgets that anything is up to date, but not what is ramal's.
    pub fn start_afresh(&mut self) {
        self.afresh = true;
        self.types.values_mut().for_each(|entry| *entry = TypeEntry::default());
        self.links
            .values_mut()
            .flat_map(BTreeMap::values_mut)
            .for_each(|signature| *signature = None);
    }

    pub fn gap(&self, model: &Model, schema: &Schema) -> Gap {
        let fits =
            |layout: &Layout| schema.get(&layout.name).is_some_and(|found| layout.fits(found));
        let (mut current, mut new_leaves) = (Scope::uniform(model, true), BTreeSet::new());
        for (index, link) in model.links.iter().enumerate() {
            let signature = self
                .links
                .get(&model.tables[link.child].label)
                .and_then(|links| links.get(&link.label));
            current.links[index] =
                signature == Some(&Some(link.signature)) && fits(&Layout::of_link(link));
        }
        for (index, table) in model.tables.iter().enumerate() {
            match self.types.get(&table.label).filter(|entry| entry.holds(table)) {
                Some(entry) if Layout::of_table(model, index).iter().all(fits) => {
                    new_leaves.extend(
                        TypeEntry::of(table).leaves.difference(&entry.leaves).map(|leaf| leaf.0),
                    );
                }
                _ => current.exclude(model, index),
            }
        }
        let types: BTreeSet<String> = model.tables.iter().flat_map(Table::type_names).collect();
        let links: BTreeSet<_> =
            model.links.iter().map(|link| (&model.tables[link.child].label, &link.label)).collect();
        let held = self
            .links
            .iter()
            .flat_map(|(child, links)| links.keys().map(move |label| (child, label)));
        Gap {
            current,
            new_leaves,
            retired_types: self
                .types
                .keys()
                .filter(|name| !types.contains(*name))
                .cloned()
                .collect(),
            retired_links: held
                .filter(|link| !links.contains(link))
                .map(|(a, b)| (a.clone(), b.clone()))
                .collect(),
        }
    }

    /// Fails if the model needs a type that holds someone else's records.
    pub fn check_labels(&self, model: &Model, schema: &Schema) -> Result<()> {
        let ours: BTreeSet<&String> =
            self.types.keys().chain(self.links.values().flat_map(BTreeMap::keys)).collect();
        let of_tables = model
            .tables
            .iter()
            .flat_map(|table| table.type_names().into_iter().map(move |name| (table, name)));
        let of_links =
            model.links.iter().map(|link| (&model.tables[link.child], link.label.clone()));
        let is_taken = |name: &String| {
            !ours.contains(name) && schema.get(name).is_some_and(|found| found.records > 0)
        };
        match of_tables.chain(of_links).find(|(_, name)| is_taken(name)) {
            Some((table, _)) => Err(Fault::from(Reason::LabelInUse).on(table.relation)),
            None => Ok(()),
        }
    }

    /// Claims the types of all that is outside `current`, and notes that it must be copied.
    pub fn mark_stale(&mut self, model: &Model, current: &Scope) {
        for (table, _) in model.tables.iter().zip(&current.tables).filter(|(_, current)| !**current)
        {
            table
                .type_names()
                .into_iter()
                .for_each(|name| self.types.entry(name).or_default().signature = None);
        }
        for (link, _) in model.links.iter().zip(&current.links).filter(|(_, current)| !**current) {
            self.set_link(model, link, None);
        }
    }

    /// For a table that is not in the model at present.
    pub fn mark_relation_stale(&mut self, relation: u32) {
        self.types
            .values_mut()
            .filter(|entry| entry.relation == relation)
            .for_each(|entry| entry.signature = None);
    }

    pub fn mark_copied(&mut self, table: &Table) {
        self.types.insert(table.label.clone(), TypeEntry::of(table));
    }

    pub fn mark_linked(&mut self, model: &Model, link: &Link) {
        self.set_link(model, link, Some(link.signature));
    }

    fn set_link(&mut self, model: &Model, link: &Link, signature: Option<u64>) {
        self.links
            .entry(model.tables[link.child].label.clone())
            .or_default()
            .insert(link.label.clone(), signature);
    }

    /// They are no longer followed, and may be wanted again before they have been removed.
    pub fn mark_retired_stale(&mut self, gap: &Gap) {
        gap.retired_types
            .iter()
            .for_each(|name| _ = self.types.insert(name.clone(), TypeEntry::default()));
        for (child, label) in &gap.retired_links {
            self.links.entry(child.clone()).or_default().insert(label.clone(), None);
        }
    }

    pub fn forget_retired(&mut self, gap: &Gap) {
        gap.retired_types.iter().for_each(|name| _ = self.types.remove(name));
        for (child, label) in &gap.retired_links {
            self.links.entry(child.clone()).or_default().remove(label);
        }
        self.links.retain(|_, links| !links.is_empty());
    }

    /// Whether the graph has a copy of this table that no resync has written off.
    pub fn protects(&self, table: &Table) -> bool {
        self.types
            .values()
            .any(|entry| (entry.relation, entry.generation) == (table.relation, table.generation))
    }
}
