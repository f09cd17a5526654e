//! The types that a model needs, and the SQL that turns what a database has into them.

use super::cypher::leading;
use crate::arcadedb::{Kind, Type, sql_name as name};
use crate::mirror::model::{Link, Model};

pub struct Layout {
    pub name: String,
    pub kind: Kind,
    properties: Vec<(String, &'static str)>,
    /// Has the unique index, unless it is empty.
    key: Vec<String>,
    /// With the kind of their index.
    lookups: Vec<(Vec<String>, &'static str)>,
}

/// Runs in the order of its fields.
#[derive(Default)]
pub struct Migration {
    pub before: Vec<String>,
    /// Properties to remove from every record.
    pub clear: Vec<String>,
    pub after: Vec<String>,
}

impl Layout {
    pub fn of_link(link: &Link) -> Self {
        Self {
            name: link.label.clone(),
            kind: Kind::Edge,
            properties: vec![],
            key: vec![],
            lookups: vec![],
        }
    }

    pub fn of_table(model: &Model, index: usize) -> Vec<Self> {
        let table = &model.tables[index];
        let mut vertex = Self {
            name: table.label.clone(),
            kind: Kind::Vertex,
            properties: table
                .properties
                .iter()
                .map(|property| (property.name.clone(), property.data_type()))
                .collect(),
            key: leading(table, table.key),
            lookups: Vec::new(),
        };
        if let Some(ends) = &table.ends {
            let (name, properties) = (table.label.clone(), vertex.properties.clone());
            let edge = Self { name, kind: Kind::Edge, properties, key: vec![], lookups: vec![] };
            vertex.name = table.orphan_label();
            ends.iter().for_each(|end| vertex.look_up_waiting(table.names(&end.properties)));
            return vec![edge, vertex];
        }
        for link in model.links.iter().filter(|link| link.child == index) {
            let types =
                link.to.properties.iter().map(|&property| table.properties[property].data_type());
            vertex.properties.extend(link.markers.iter().cloned().zip(types));
            vertex.look_up_waiting(link.markers.clone());
        }
        let ends = model.tables.iter().flat_map(|other| other.ends.iter().flatten());
        for to in
            model.links.iter().map(|link| &link.to).chain(ends).filter(|to| to.parent == index)
        {
            vertex.look_up_by(table.names(&to.referenced), "NOTUNIQUE");
        }
        vec![vertex]
    }

    /// Any number of rows may wait for one parent, and a tree takes quadratic time over that many equal keys.
    /// Only a tree is sure to take 1.5 and 1.50 for equal.
    fn look_up_waiting(&mut self, properties: Vec<String>) {
        let has_decimal = self
            .properties
            .iter()
            .any(|(name, data_type)| properties.contains(name) && *data_type == "DECIMAL");
        self.look_up_by(properties, if has_decimal { "NOTUNIQUE" } else { "NOTUNIQUE_HASH" });
    }

    fn look_up_by(&mut self, properties: Vec<String>, kind: &'static str) {
        let is_key = self.key.iter().all(|property| properties.contains(property));
        if !is_key && self.lookups.iter().all(|(other, _)| *other != properties) {
            self.lookups.push((properties, kind));
        }
    }

    /// Whether a type can hold these rows as it is.
    pub fn fits(&self, found: &Type) -> bool {
        found.kind == self.kind && (self.key.is_empty() || self.has_key(found))
    }

    fn has_key(&self, found: &Type) -> bool {
        let is_indexed =
            found.indexes.iter().any(|index| index.unique && index.properties == self.key);
        is_indexed
            && self.properties[..self.key.len()].iter().all(|property| declares(found, property))
    }

    /// `found` is of the same kind. Indexes that users added stay, unless they are unique or lose a property.
    pub fn migration(&self, found: Option<&Type>) -> Migration {
        let mut migration = Migration::default();
        let (this, mut indexes) = (name(&self.name), Vec::new());
        match found {
            None => {
                let kind = if self.kind == Kind::Edge { "EDGE" } else { "VERTEX" };
                migration.after.push(format!("CREATE {kind} TYPE {this} IF NOT EXISTS"));
            }
            Some(found) => {
                let is_wanted = |name: &str, data_type: &str| {
                    self.properties.iter().any(|p| p.0 == name && p.1 == data_type)
                };
                let unwanted = found
                    .properties
                    .iter()
                    .filter(|property| !is_wanted(&property.name, &property.data_type));
                migration.clear = unwanted.map(|property| property.name.clone()).collect();
                migration.after.extend(
                    migration.clear.iter().map(|old| format!("DROP PROPERTY {this}.{}", name(old))),
                );
                // Old records lose a new key, which they might not satisfy, and stay until the sweep.
                if !self.has_key(found) {
                    migration.clear.extend(self.key.iter().cloned());
                }
                for index in &found.indexes {
                    let is_cleared =
                        index.properties.iter().any(|property| migration.clear.contains(property));
                    if is_cleared || index.unique && index.properties != self.key {
                        migration.before.push(format!("DROP INDEX {}", name(&index.name)));
                    } else {
                        indexes.push(&index.properties);
                    }
                }
            }
        }
        let missing = self
            .properties
            .iter()
            .filter(|property| found.is_none_or(|found| !declares(found, property)));
        migration.after.extend(
            missing.map(|(new, data_type)| {
                format!("CREATE PROPERTY {this}.{} {data_type}", name(new))
            }),
        );
        let wanted = [(&self.key, "UNIQUE")]
            .into_iter()
            .chain(self.lookups.iter().map(|(lookup, kind)| (lookup, *kind)));
        for (properties, kind) in
            wanted.filter(|(properties, _)| !properties.is_empty() && !indexes.contains(properties))
        {
            let properties: Vec<String> =
                properties.iter().map(|property| name(property)).collect();
            migration
                .after
                .push(format!("CREATE INDEX ON {this} ({}) {kind}", properties.join(", ")));
        }
        migration
    }
}

fn declares(found: &Type, (name, data_type): &(String, &str)) -> bool {
    found
        .properties
        .iter()
        .any(|property| property.name == *name && property.data_type == *data_type)
}
