//! What the graph should look like for the mirrored tables. Plain Rust, derived from a [`Catalog`].

mod catalog;
mod columns;
mod derive;
mod flaw;
mod names;

pub use catalog::Catalog;
pub use columns::{Form, Property, Scalar};
pub use flaw::Flaw;
pub use names::{CHECKPOINT, LEDGER, is_orphan_label};

use std::hash::Hasher;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    /// Parents come before their children, cycles aside, and join tables last.
    pub tables: Vec<Table>,
    pub links: Vec<Link>,
    /// Mapped tables that cannot be mirrored as they are now.
    pub flawed: Vec<(u32, Flaw)>,
    /// Relations whose DDL can change this model, sorted.
    pub watched: Vec<u32>,
    /// The table of mappings, whose rows can too.
    pub mappings: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub relation: u32,
    pub label: String,
    /// Raised by a resync.
    pub generation: i64,
    pub mirrors_truncate: bool,
    /// The key comes first, then the other columns, each group followed by what is derived from it.
    pub properties: Vec<Property>,
    /// How many properties make the key.
    pub key: usize,
    pub tenant: Option<usize>,
    /// The tables that hold the rows: this one, or its partitions.
    pub leaves: Vec<Leaf>,
    /// Set for a join table, whose rows are edges from the first end to the second.
    pub ends: Option<[Reference; 2]>,
    /// Whether every leaf's replica identity includes the key.
    pub identifiable: bool,
    pub has_primary_key: bool,
    pub has_heirs: bool,
    /// Changes when the rows must be copied again.
    pub signature: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Leaf {
    pub relation: u32,
    /// While detached, a partition may have held keys that others held too.
    pub attachment: u64,
    /// The attribute number in this leaf of each of the table's columns, mirrored or not.
    pub attributes: Vec<i16>,
}

/// Properties of a row that name a row of `parent` by its `referenced` properties.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub properties: Vec<usize>,
    pub parent: usize,
    pub referenced: Vec<usize>,
}

/// A foreign key that is an edge.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub label: String,
    pub constraint: String,
    pub child: usize,
    pub to: Reference,
    /// Indexed properties that repeat the foreign key while it matches no row, so that a parent
    /// that arrives later finds its children.
    pub markers: Vec<String>,
    pub signature: u64,
}

impl Table {
    /// The vertex type in which the rows of a join table wait while one of their ends is missing.
    pub fn orphan_label(&self) -> String {
        names::orphans_of(&self.label)
    }

    pub fn kind(&self) -> &'static str {
        if self.ends.is_some() { "edge" } else { "vertex" }
    }

    /// What a user should know of a table that can be mirrored.
    pub fn note(&self) -> Option<&'static str> {
        self.has_heirs.then_some(
            "only its own rows are mirrored; mirror each table that inherits from it too",
        )
    }

    /// The types that hold this table's rows.
    pub fn type_names(&self) -> Vec<String> {
        std::iter::once(self.label.clone())
            .chain(self.ends.is_some().then(|| self.orphan_label()))
            .collect()
    }

    /// How many leading properties find a row: the key, and in a join table the values that find its ends.
    pub fn identity(&self) -> usize {
        self.ends
            .iter()
            .flatten()
            .flat_map(|end| &end.properties)
            .map(|last| last + 1)
            .fold(self.key, usize::max)
    }

    pub fn names(&self, properties: &[usize]) -> Vec<String> {
        properties.iter().map(|&property| self.properties[property].name.clone()).collect()
    }
}

impl Model {
    /// Whether no link may have this label.
    pub fn reserves(&self, label: &str) -> bool {
        [CHECKPOINT, LEDGER].contains(&label)
            || self.tables.iter().flat_map(Table::type_names).any(|name| name == label)
    }

    pub fn table(&self, relation: u32) -> Option<&Table> {
        self.tables.iter().find(|table| table.relation == relation)
    }
}

/// A hash that is the same in every release, as the graph stores it.
fn fingerprint(facts: &serde_json::Value) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(facts.to_string().as_bytes());
    hasher.finish()
}
