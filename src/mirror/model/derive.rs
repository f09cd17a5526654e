//! From tables and foreign keys to vertex and edge types.

use super::catalog::{Catalog, ForeignKey, Source, is_subset};
use super::columns::{self, Side};
use super::{CHECKPOINT, Flaw, LEDGER, Leaf, Link, Model, Reference, Table, fingerprint, names};
use crate::arcadedb::is_valid_type_name;
use serde_json::json;
use std::collections::{BTreeSet, HashMap, HashSet};

/// A foreign key whose columns and parent are mirrored.
struct Followed<'a> {
    key: &'a ForeignKey,
    parent: usize,
    /// For each column, the child's side and the parent's.
    sides: Vec<[Side; 2]>,
}

/// A table on its way into the model.
struct Draft<'a> {
    source: &'a Source,
    label: String,
    is_edge: bool,
    /// Of a join table, its two ends. Of any other, its links with their labels.
    references: Vec<(Followed<'a>, String)>,
}

impl Model {
    pub fn derive(catalog: &Catalog) -> Self {
        let mut sources: Vec<&Source> = catalog.tables.iter().collect();
        let mut flawed: Vec<(u32, Flaw)> =
            sources.iter().filter_map(|t| Some((t.relation, Flaw::of(t)?))).collect();
        let drafts = loop {
            sources.retain(|table| flawed.iter().all(|(relation, _)| *relation != table.relation));
            match draft(catalog, &sources) {
                Ok(drafts) => break drafts,
                Err(flaws) => flawed.extend(flaws),
            }
        };
        let members =
            catalog.tables.iter().flat_map(|table| &table.members).map(|member| member.relation);
        let composites = catalog.types.values().filter_map(|found| found.relation);
        let watched: BTreeSet<u32> = members.chain(composites).chain([catalog.mappings]).collect();
        Self {
            flawed,
            mappings: catalog.mappings,
            watched: watched.into_iter().collect(),
            ..assemble(catalog, &drafts)
        }
    }
}

/// Decides what is a vertex and what an edge, and names both.
fn draft<'a>(
    catalog: &Catalog,
    sources: &[&'a Source],
) -> Result<Vec<Draft<'a>>, Vec<(u32, Flaw)>> {
    let owners: HashMap<u32, usize> = (sources.iter().enumerate())
        .flat_map(|(index, table)| table.members.iter().map(move |member| (member.relation, index)))
        .collect();
    let follow = |child: &Source, key: &'a ForeignKey| {
        let index = *owners.get(&key.parent)?;
        let parent = sources[index];
        // A key to one partition names one row of the whole table only if that is unique there too.
        let is_unique = parent.unique_keys.iter().any(|unique| is_subset(unique, &key.referenced));
        let pairs = || key.columns.iter().zip(&key.referenced);
        (is_unique && pairs().all(|(from, to)| child.mirrors(from) && parent.mirrors(to))).then(
            || {
                let sides = pairs()
                    .map(|(from, to)| columns::comparable(catalog, (child, from), (parent, to)))
                    .collect();
                Followed { key, parent: index, sides }
            },
        )
    };

    let mut labels = HashSet::from([CHECKPOINT.to_owned(), LEDGER.to_owned()]);
    let (mut drafts, mut flaws) = (Vec::new(), Vec::new());
    for &source in sources {
        let ends = join_keys(source, &distinct_keys(source, &owners))
            .filter(|_| source.mapping.as_edge != Some(false))
            .and_then(|[from, to]| Some([follow(source, from)?, follow(source, to)?]));
        let (label, is_edge) = (names::of_table(source, ends.is_some()), ends.is_some());
        if source.mapping.as_edge == Some(true) && !is_edge {
            flaws.push((source.relation, Flaw::NotAnEdge));
        } else if !is_valid_type_name(&label) {
            flaws.push((source.relation, Flaw::BadLabel(label.clone())));
        } else if !labels.insert(label.clone())
            || is_edge && !labels.insert(names::orphans_of(&label))
        {
            flaws.push((source.relation, Flaw::LabelTaken(label.clone())));
        }
        let references = ends.into_iter().flatten().map(|end| (end, String::new())).collect();
        drafts.push(Draft { source, label, is_edge, references });
    }
    for draft in drafts.iter_mut().filter(|draft| !draft.is_edge) {
        let keys = distinct_keys(draft.source, &owners);
        let named = keys.iter().zip(names::of_edges(draft.source, &keys, &labels));
        draft.references =
            named.filter_map(|(key, label)| Some((follow(draft.source, key)?, label?))).collect();
    }
    if flaws.is_empty() { Ok(drafts) } else { Err(flaws) }
}

/// The same key declared twice, as on each of several partitions, counts once.
fn distinct_keys<'a>(table: &'a Source, owners: &HashMap<u32, usize>) -> Vec<&'a ForeignKey> {
    let mut seen = HashSet::new();
    let identity = |key: &'a ForeignKey| {
        let pairs: BTreeSet<_> = key.columns.iter().zip(&key.referenced).collect();
        (owners.get(&key.parent).copied().ok_or(key.parent), pairs)
    };
    table.foreign_keys.iter().filter(|key| seen.insert(identity(key))).collect()
}

/// The two foreign keys that make up the key of a join table, in the key's order.
fn join_keys<'a>(table: &Source, keys: &[&'a ForeignKey]) -> Option<[&'a ForeignKey; 2]> {
    let key = table.key_columns();
    let within: Vec<_> =
        keys.iter().copied().filter(|foreign| is_subset(&foreign.columns, key)).collect();
    // With a shared tenant column, that column's own foreign key is no end.
    let is_part = |small: &ForeignKey| {
        within.iter().any(|large| {
            small.columns.len() < large.columns.len() && is_subset(&small.columns, &large.columns)
        })
    };
    let ends: Vec<_> = within.iter().copied().filter(|foreign| !is_part(foreign)).collect();
    let [first, second] = ends[..] else { return None };
    let covered =
        key.iter().all(|column| first.columns.contains(column) || second.columns.contains(column));
    let leading = key
        .iter()
        .find(|column| first.columns.contains(column) != second.columns.contains(column))?;
    (covered && !table.referenced)
        .then(|| if first.columns.contains(leading) { [first, second] } else { [second, first] })
}

fn parents_first(drafts: &[Draft]) -> Vec<usize> {
    let (mut order, mut seen) = (Vec::new(), vec![false; drafts.len()]);
    let mut stack: Vec<(usize, bool)> =
        (0..drafts.len()).rev().map(|index| (index, false)).collect();
    while let Some((index, has_parents_placed)) = stack.pop() {
        if has_parents_placed {
            order.push(index);
        } else if !std::mem::replace(&mut seen[index], true) {
            stack.push((index, true));
            stack.extend(
                drafts[index].references.iter().map(|(followed, _)| (followed.parent, false)),
            );
        }
    }
    order.sort_by_key(|&index| drafts[index].is_edge);
    order
}

fn assemble(catalog: &Catalog, drafts: &[Draft]) -> Model {
    let mut sides = vec![Vec::new(); drafts.len()];
    for (index, draft) in drafts.iter().enumerate() {
        for (followed, _) in &draft.references {
            sides[index].extend(followed.sides.iter().map(|[from, _]| *from));
            sides[followed.parent].extend(followed.sides.iter().map(|[_, to]| *to));
        }
    }
    let order = parents_first(drafts);
    let places: HashMap<usize, usize> =
        order.iter().enumerate().map(|(place, &index)| (index, place)).collect();
    let mut tables: Vec<Table> =
        order.iter().map(|&index| table(catalog, &drafts[index], &sides[index])).collect();

    let mut links = Vec::new();
    for (child, draft) in order.iter().map(|&index| &drafts[index]).enumerate() {
        let mut names = names::Properties::besides(
            tables[child].properties.iter().map(|found| found.name.clone()),
        );
        let mut ends = Vec::new();
        for (followed, label) in &draft.references {
            let parent = places[&followed.parent];
            let find = |table: usize, side: usize| -> Vec<usize> {
                let sides = followed.sides.iter().map(|sides| sides[side]);
                sides.filter_map(|side| columns::find(&tables[table].properties, side)).collect()
            };
            let to = Reference { properties: find(child, 0), parent, referenced: find(parent, 1) };
            let columns = tables[child].names(&to.properties);
            let facts =
                json!([columns, tables[parent].label, tables[parent].names(&to.referenced)]);
            if draft.is_edge {
                tables[child].signature = fingerprint(&json!([tables[child].signature, facts]));
                ends.push(to);
            } else {
                let markers = columns
                    .iter()
                    .map(|column| names.derived(format!("{column}__missing")))
                    .collect();
                let (label, constraint) = (label.clone(), followed.key.name.clone());
                links.push(Link {
                    label,
                    constraint,
                    child,
                    to,
                    signature: fingerprint(&json!([facts, markers])),
                    markers,
                });
            }
        }
        tables[child].ends = ends.try_into().ok();
    }
    Model { tables, links, ..Model::default() }
}

fn table(catalog: &Catalog, draft: &Draft, sides: &[Side]) -> Table {
    let source = draft.source;
    let key = source.key.as_ref().expect("a table without a flaw has a key");
    let properties = columns::properties(catalog, source, sides);
    let tenant = source.mapping.tenant_column.as_ref().and_then(|name| source.position_of(name));
    let tenant =
        tenant.and_then(|column| properties.iter().position(|property| property.column == column));
    let types = properties.iter().flat_map(|property| catalog.closure_of(property.sql_type));
    let types: Vec<_> = types.map(|id| (id, &catalog.types[&id].fields)).collect();
    let layout: Vec<_> =
        properties.iter().map(|p| (&p.name, source.columns[p.column].number, p.form)).collect();
    let leaves = source.leaves().map(|leaf| Leaf {
        relation: leaf.relation,
        attachment: leaf.attachment,
        attributes: leaf.attributes.clone(),
    });
    Table {
        relation: source.relation,
        label: draft.label.clone(),
        generation: source.mapping.generation,
        mirrors_truncate: source.mapping.on_truncate == "mirror",
        key: key.columns.len(),
        tenant,
        leaves: leaves.collect(),
        ends: None,
        identifiable: source.is_identifiable(),
        has_heirs: source.has_heirs,
        has_primary_key: key.primary,
        signature: fingerprint(&json!([key.id, key.columns.len(), layout, types, tenant])),
        properties,
    }
}
