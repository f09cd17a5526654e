//! The records that no row stood for, by key.

use super::values;
use crate::mirror::model::{Property, Table};
use crate::mirror::plan::Row;
use indexmap::IndexMap;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::hash::BuildHasher;

pub struct Stray {
    /// JSON values.
    pub key: Vec<String>,
    pub version: u64,
}

pub struct Strays<'a> {
    key: &'a [Property],
    by_outline: IndexMap<Vec<String>, Vec<Stray>>,
    pub added: usize,
}

impl<'a> Strays<'a> {
    pub fn of(table: &'a Table) -> Self {
        Self { key: &table.properties[..table.key], by_outline: IndexMap::new(), added: 0 }
    }

    pub fn add(&mut self, record: &BTreeMap<String, Box<RawValue>>) {
        let value = |name| record.get(name).map_or("null", |value| value.get()).to_owned();
        let key: Vec<String> = self.key.iter().map(|property| value(&property.name)).collect();
        let content: Vec<_> = record.iter().map(|(name, value)| (name, value.get())).collect();
        let version = fnv::FnvBuildHasher::default().hash_one(content);
        let outline = self.outline(|index| key[index].as_bytes());
        self.by_outline.entry(outline).or_default().push(Stray { key, version });
        self.added += 1;
    }

    /// Forgets those with this row's key.
    pub fn excuse(&mut self, row: &Row) {
        let (key, outline) = (self.key, self.outline(|index| row.cell(index)));
        let is_same = |stray: &Stray| {
            (0..key.len()).all(|at| values::are_equal(&key[at], row.cell(at), &stray.key[at]))
        };
        if let Some(alike) = self.by_outline.get_mut(&outline) {
            alike.retain(|stray| !is_same(stray));
        }
    }

    pub fn into_rest(self) -> impl Iterator<Item = Stray> {
        self.by_outline.into_values().flatten()
    }

    fn outline<'v>(&self, value: impl Fn(usize) -> &'v [u8]) -> Vec<String> {
        let properties = self.key.iter().enumerate();
        properties.map(|(index, property)| values::outline(property, value(index))).collect()
    }
}
