//! The types that a database has.

use super::{Body, Client, Error, Language};
use serde::Deserialize;
use std::collections::HashMap;

/// By name. Vertex, edge and document types share one namespace.
pub type Schema = HashMap<String, Type>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Vertex,
    Edge,
    #[serde(other)]
    Document,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Type {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    #[serde(default)]
    pub records: u64,
    #[serde(default)]
    pub properties: Vec<Property>,
    #[serde(default)]
    pub indexes: Vec<Index>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Property {
    pub name: String,
    #[serde(rename = "type")]
    pub data_type: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    pub properties: Vec<String>,
}

impl Client {
    pub fn schema(&self) -> Result<Schema, Error> {
        let types: Vec<Type> =
            self.query(&Body::new(Language::Sql, "SELECT FROM schema:types"), None)?;
        Ok(types.into_iter().map(|found| (found.name.clone(), found)).collect())
    }
}

/// A type's name becomes part of file names, percent-encoded, so it must leave room for their endings.
pub fn is_valid_type_name(name: &str) -> bool {
    let encoded: usize = name
        .bytes()
        .map(|c| if c.is_ascii_alphanumeric() || b"._-".contains(&c) { 1 } else { 3 })
        .sum();
    (1..=192).contains(&encoded) && !name.contains([',', '*', '~']) && !name.starts_with('$')
}
