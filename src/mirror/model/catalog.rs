//! What Postgres says of the mapped tables: the result of `catalog.sql`.

use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Deserialize)]
pub struct Catalog {
    /// In the order in which they were mapped.
    pub tables: Vec<Source>,
    /// Every type that a column uses, at any depth.
    pub types: BTreeMap<u32, SqlType>,
    /// The table of mappings itself.
    pub mappings: u32,
    /// Transactions before this one had ended when the catalog was read.
    pub horizon: u32,
}

#[derive(Deserialize)]
pub struct Source {
    pub relation: u32,
    pub schema: String,
    pub name: String,
    pub mapping: Mapping,
    pub columns: Vec<Column>,
    /// The primary key, or else the index of the replica identity.
    pub key: Option<Key>,
    /// The table and its partitions at every level.
    pub members: Vec<Member>,
    /// Of every member.
    pub foreign_keys: Vec<ForeignKey>,
    pub unique_keys: Vec<Vec<String>>,
    /// Whether any foreign key, of any table, points here.
    pub referenced: bool,
    /// Other tables inherit from it, and are no partitions.
    pub has_heirs: bool,
}

#[derive(Deserialize)]
pub struct Mapping {
    pub label: Option<String>,
    pub tenant_column: Option<String>,
    pub skip: Vec<String>,
    pub columns: Option<Vec<String>>,
    pub on_truncate: String,
    pub as_edge: Option<bool>,
    /// By constraint name; `None` leaves the edge out.
    pub edges: BTreeMap<String, Option<String>>,
    pub generation: i64,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    pub number: i16,
    pub sql_type: u32,
    pub modifier: i32,
    /// A virtual generated column, which has no value in the WAL.
    pub is_virtual: bool,
    /// Its collation takes different strings for equal.
    pub is_loose: bool,
}

#[derive(Deserialize)]
pub struct Key {
    /// The constraint, which outlives a REINDEX, or else the index.
    pub id: u32,
    pub columns: Vec<String>,
    pub primary: bool,
    pub immediate: bool,
}

#[derive(Deserialize)]
pub struct Member {
    pub relation: u32,
    pub kind: char,
    pub is_logged_heap: bool,
    pub file: u32,
    /// Changes when it, or a partition above it, is attached again.
    pub attachment: u64,
    pub attributes: Vec<i16>,
    /// The columns of the replica identity; `None` for all of them.
    pub identity: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub columns: Vec<String>,
    pub parent: u32,
    /// Of the root of the parent's partitions.
    pub parent_name: String,
    pub referenced: Vec<String>,
}

#[derive(Deserialize)]
pub struct SqlType {
    pub name: String,
    pub builtin: bool,
    pub extension: Option<String>,
    /// Of a domain.
    pub base: Option<u32>,
    pub modifier: i32,
    /// Of an array.
    pub element: Option<u32>,
    /// The types inside a composite or a range.
    pub parts: Vec<u32>,
    /// Of a composite.
    pub relation: Option<u32>,
    pub fields: Vec<i16>,
}

impl SqlType {
    /// Its name if it is one that ramal knows: any user can make a type of the same name.
    pub fn known_name(&self) -> &str {
        let is_known =
            self.builtin || matches!(self.extension.as_deref(), Some("vector" | "citext"));
        if is_known { &self.name } else { "" }
    }
}

impl Catalog {
    /// A mapped table that has become a partition of another is mirrored as part of that one, which then leaves
    /// out whatever it left out.
    pub fn absorb_partitions(mut self) -> Self {
        let roots: BTreeMap<u32, u32> = (self.tables.iter())
            .flat_map(|table| table.members.iter().map(|member| (member.relation, table.relation)))
            .filter(|(member, root)| member != root)
            .collect();
        let absorbed: Vec<Source> =
            self.tables.extract_if(.., |table| roots.contains_key(&table.relation)).collect();
        for Source { relation, mapping, .. } in absorbed {
            let holds_it = |table: &&mut Source| {
                table.members.iter().any(|member| member.relation == relation)
            };
            for root in self.tables.iter_mut().filter(holds_it) {
                let names = root.columns.iter().map(|column| &column.name);
                let hidden = |name: &&String| {
                    mapping.skip.contains(name)
                        || mapping.columns.as_ref().is_some_and(|allowed| !allowed.contains(name))
                };
                root.mapping.skip.extend(names.filter(hidden).cloned());
            }
        }
        self
    }

    /// The type under any domains.
    pub fn base_of(&self, sql_type: u32) -> u32 {
        self.types[&sql_type].base.map_or(sql_type, |base| self.base_of(base))
    }

    /// A type and all that it is made of.
    pub fn closure_of(&self, sql_type: u32) -> Vec<u32> {
        let found = &self.types[&sql_type];
        let inner = found.base.iter().chain(&found.element).chain(&found.parts);
        std::iter::once(sql_type).chain(inner.flat_map(|&inner| self.closure_of(inner))).collect()
    }

    /// The name that stands for this foreign key of a mapped table: of several alike, on its partitions, the first.
    pub fn deciding_key(&self, relation: u32, name: &str) -> Option<String> {
        let keys = &self.tables.iter().find(|table| table.relation == relation)?.foreign_keys;
        let named = keys.iter().find(|key| key.name == name)?;
        let is_alike = |key: &&ForeignKey| {
            (&key.columns, key.parent, &key.referenced)
                == (&named.columns, named.parent, &named.referenced)
        };
        keys.iter().find(is_alike).map(|key| key.name.clone())
    }

    /// The file that held each leaf's rows. Once that changes, an older snapshot no longer sees them.
    pub fn files(&self) -> BTreeMap<u32, u32> {
        self.tables
            .iter()
            .flat_map(|table| &table.members)
            .map(|member| (member.relation, member.file))
            .collect()
    }
}

impl Source {
    pub fn position_of(&self, column: &str) -> Option<usize> {
        self.columns.iter().position(|found| found.name == column)
    }

    pub fn key_columns(&self) -> &[String] {
        self.key.as_ref().map_or(&[], |key| &key.columns)
    }

    pub fn leaves(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.kind != 'p')
    }

    pub fn mirrors(&self, column: &String) -> bool {
        let allowed = self.mapping.columns.as_ref().is_none_or(|allowed| allowed.contains(column));
        let stored =
            self.position_of(column).is_some_and(|position| !self.columns[position].is_virtual);
        allowed && stored && !self.mapping.skip.contains(column)
    }

    pub fn is_identifiable(&self) -> bool {
        self.leaves().all(|leaf| {
            leaf.identity.as_ref().is_none_or(|identity| is_subset(self.key_columns(), identity))
        })
    }
}

pub fn is_subset(some: &[String], all: &[String]) -> bool {
    some.iter().all(|name| all.contains(name))
}
