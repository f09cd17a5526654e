//! The names of types and properties.

use super::catalog::{ForeignKey, Source};
use crate::arcadedb::is_valid_type_name;
use std::collections::HashSet;

pub const CHECKPOINT: &str = "RamalCheckpoint";
pub const LEDGER: &str = "RamalLedger";

pub fn of_table(table: &Source, is_edge: bool) -> String {
    let name = if table.schema == "public" {
        table.name.clone()
    } else {
        format!("{}.{}", table.schema, table.name)
    };
    table.mapping.label.clone().unwrap_or(if is_edge { name.to_uppercase() } else { name })
}

pub fn orphans_of(label: &str) -> String {
    format!("{label}__orphan")
}

pub fn is_orphan_label(label: &str) -> bool {
    label.ends_with(&orphans_of(""))
}

fn natural_edge(key: &ForeignKey) -> String {
    match key.columns.as_slice() {
        [column] => {
            let name = column.to_uppercase();
            name.strip_suffix("_ID").filter(|stem| !stem.is_empty()).unwrap_or(&name).into()
        }
        _ => key.parent_name.to_uppercase(),
    }
}

/// The edge type of each of a table's foreign keys; `None` where the mapping leaves it out.
pub fn of_edges(
    table: &Source,
    keys: &[&ForeignKey],
    table_labels: &HashSet<String>,
) -> Vec<Option<String>> {
    let chosen = |key: &ForeignKey| table.mapping.edges.get(&key.name).cloned();
    let wishes: Vec<_> =
        keys.iter().map(|key| chosen(key).unwrap_or_else(|| Some(natural_edge(key)))).collect();
    let mut labels: Vec<Option<String>> = Vec::new();
    for (key, wish) in keys.iter().zip(&wishes) {
        // A key keeps its name when the one that it clashed with is renamed or left out.
        let rivals = keys
            .iter()
            .zip(&wishes)
            .filter(|(other, theirs)| *theirs == wish || Some(natural_edge(other)) == *wish);
        let shared = chosen(key).is_none() && rivals.count() > 1;
        let label = wish.clone().map(|mut label| {
            if shared || table_labels.contains(&label) || !is_valid_type_name(&label) {
                label = key.name.to_uppercase().replace([',', '*', '~', '$'], "_");
            }
            while table_labels.contains(&label)
                || labels.iter().flatten().any(|other| *other == label)
            {
                label.push('_');
            }
            label
        });
        labels.push(label);
    }
    labels
}

/// Hands out the property names of one type. A derived name never takes a column's.
pub struct Properties(HashSet<String>);

impl Properties {
    pub fn of(table: &Source) -> Self {
        Self(table.columns.iter().map(|column| column.name.clone()).collect())
    }

    pub fn besides(taken: impl Iterator<Item = String>) -> Self {
        Self(taken.collect())
    }

    /// ArcadeDB keeps names that begin with `@` for itself, and reads `x by key` in an index as an option.
    pub fn column(&mut self, name: &str) -> String {
        let is_option =
            [" by key", " by value", " by item"].iter().any(|option| name.ends_with(option));
        if name.starts_with('@') || is_option {
            self.derived(format!("_{name}_"))
        } else {
            name.into()
        }
    }

    pub fn derived(&mut self, mut name: String) -> String {
        while !self.0.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}
