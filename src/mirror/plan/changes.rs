//! The statements for a batch of changes.

use super::batch::{Batch, Net, Origin};
use super::cypher::{
    cells, keyed, leading, node, row_map, set, set_from_row, steps, where_changed,
};
use super::edges::{self, Inbound};
use super::{Clause, Rows};
use crate::arcadedb::{cypher_name as name, sql_name};
use crate::mirror::model::{Form, Link, Model};
use std::collections::{BTreeMap, BTreeSet};

/// From here on, a faster insert is worth the session that its own request needs.
const MANY_NEW: usize = 1_000;
/// That insert repeats the names in each record, and the size of a batch does not allow for them.
const MAX_NAME_BYTES: usize = 16 << 20;

/// The tables and links, by position, that are kept up to date. A copy takes care of the rest.
#[derive(Clone)]
pub struct Scope {
    pub tables: Vec<bool>,
    pub links: Vec<bool>,
}

impl Scope {
    pub fn uniform(model: &Model, included: bool) -> Self {
        Self {
            tables: vec![included; model.tables.len()],
            links: vec![included; model.links.len()],
        }
    }

    /// Leaves out a table, and the edges that begin or end in it.
    pub fn exclude(&mut self, model: &Model, table: usize) {
        self.tables[table] = false;
        for (included, link) in self.links.iter_mut().zip(&model.links) {
            *included &= link.child != table && link.to.parent != table;
        }
        for (included, other) in self.tables.iter_mut().zip(&model.tables) {
            *included &= other.ends.iter().flatten().all(|end| end.parent != table);
        }
    }
}

pub struct Planner<'a> {
    pub(super) model: &'a Model,
    pub scope: Scope,
    outbound: Vec<Vec<&'a Link>>,
    inbound: Vec<Vec<Inbound<'a>>>,
    /// Assume nothing about which rows the graph has: slower, and right even if it was tampered with.
    pub wary: bool,
}

/// How a row is written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Write {
    Create,
    Update,
    /// An update that checks all of the row's edges, in both directions.
    Thorough,
}

/// The statements of a batch in the order that they run.
#[derive(Default)]
struct Phases {
    /// These find their edges through parents that have not changed yet.
    join_removals: Vec<Clause>,
    removals: Vec<Clause>,
    /// Afterwards no two parents answer to one foreign key.
    moves: Vec<Clause>,
    writes: Vec<Clause>,
}

impl<'a> Planner<'a> {
    pub fn new(model: &'a Model, scope: Scope) -> Self {
        let (mut outbound, mut inbound) =
            (vec![Vec::new(); model.tables.len()], vec![Vec::new(); model.tables.len()]);
        for (link, _) in model.links.iter().zip(&scope.links).filter(|(_, included)| **included) {
            outbound[link.child].push(link);
            inbound[link.to.parent].push(Inbound::Link(link));
        }
        for (index, table) in
            model.tables.iter().enumerate().filter(|(index, _)| scope.tables[*index])
        {
            for (end, to) in table.ends.iter().flatten().enumerate() {
                inbound[to.parent].push(Inbound::End(index, end));
            }
        }
        Self { model, scope, outbound, inbound, wary: false }
    }

    pub fn narrow(&mut self, scope: Scope) {
        *self = Self { wary: self.wary, ..Self::new(self.model, scope) };
    }

    pub fn clauses(&self, batch: &Batch) -> Vec<Clause> {
        let mut phases = Phases::default();
        let tables = || batch.tables.iter().filter(|(table, _)| self.scope.tables[**table]);
        // Children go first, so that their parents have none left to release.
        for (&table, net) in tables().rev() {
            match self.model.tables[table].ends {
                Some(_) => self.remove_join_rows(table, net, &mut phases),
                None => self.remove_vertices(table, batch, &mut phases),
            }
        }
        tables().for_each(|(&table, net)| self.write(table, net, &mut phases));
        let all = [phases.join_removals, phases.removals, phases.moves, phases.writes]
            .into_iter()
            .flatten();
        all.filter(|clause| clause.rows.as_ref().is_none_or(|rows| !rows.is_empty())).collect()
    }

    /// What to collect many new rows in. SQL inserts records faster than Cypher does, but makes no edges, and reads
    /// record ids into the strings of a list.
    pub fn for_many_new(&self, index: usize) -> Rows {
        let table = &self.model.tables[index];
        let has_lists = table.properties.iter().any(|property| property.form == Form::List);
        let has_links = !self.outbound[index].is_empty() || !self.inbound[index].is_empty();
        // ArcadeDB takes a record with nothing but one of these for a value.
        let is_marker = ["$bytes", "$int8"].contains(&table.properties[0].name.as_str());
        match has_lists || has_links || is_marker || table.ends.is_some() {
            true => Rows::default(),
            false => Rows::named(leading(table, table.properties.len())),
        }
    }

    /// For rows that the graph does not have.
    pub fn create(&self, index: usize, rows: Rows) -> Clause {
        let (model, table) = (self.model, &self.model.tables[index]);
        if rows.are_records() {
            let text = format!("INSERT INTO {} CONTENT :rows", sql_name(&table.label));
            return Clause::each(rows, text);
        }
        let properties = row_map(table, rows.width());
        if table.ends.is_some() {
            let text = edges::write_join_row(model, table, rows.width(), None);
            return Clause::each(rows, text);
        }
        let attach = self.outbound[index].iter().map(|link| edges::attach(model, link));
        let steps = steps(self.adoptions(index).chain(attach).collect());
        Clause::each(rows, format!("CREATE (n:{} {properties}) {steps}", name(&table.label)))
    }

    fn remove_vertices(&self, index: usize, batch: &Batch, phases: &mut Phases) {
        let (table, net) = (&self.model.tables[index], &batch.tables[&index]);
        let is_left = |inbound: &Inbound| {
            batch.tables.get(&inbound.source()).is_none_or(|source| !source.truncated)
        };
        let releases = || {
            self.inbound[index]
                .iter()
                .filter(|from| is_left(from))
                .map(|from| from.release(self.model))
        };
        let remove = || steps(releases().chain(["WITH n DETACH DELETE n".into()]).collect());
        if net.truncated {
            phases.removals.push(Clause::once(format!(
                "MATCH (n:{}) {}",
                name(&table.label),
                remove()
            )));
        }
        if !net.gone.is_empty() {
            phases.removals.push(Clause::each(
                gone(net),
                format!("MATCH {} {}", keyed(table, &table.label), remove()),
            ));
        }
        let moves = moves(net);
        if !moves.is_empty() {
            if releases().next().is_some() {
                let release =
                    format!("MATCH {} {}", keyed(table, &table.label), steps(releases().collect()));
                phases.moves.push(Clause::each(moves.clone(), release));
            }
            phases.moves.push(self.rekey(index, &table.label, moves));
        }
    }

    fn remove_join_rows(&self, index: usize, net: &Net, phases: &mut Phases) {
        let (model, table) = (self.model, &self.model.tables[index]);
        let (orphans, clauses) = (table.orphan_label(), &mut phases.join_removals);
        if net.truncated {
            let from = name(&model.tables[edges::ends(table)[0].parent].label);
            clauses.push(Clause::once(format!(
                "MATCH (:{from})-[e:{}]->() DELETE e",
                name(&table.label)
            )));
            clauses.push(Clause::once(format!("MATCH (n:{}) DELETE n", name(&orphans))));
        }
        let edge = edges::find_edge(model, table, "r", "r");
        clauses.push(Clause::each(gone(net), format!("{edge} DELETE e")));
        clauses.push(Clause::each(gone(net), format!("MATCH {} DELETE n", keyed(table, &orphans))));
        // An edge cannot change its ends, so its values wait in a vertex meanwhile.
        let moves = moves(net);
        clauses.push(Clause::each(moves.clone(), format!("{edge} {}", edges::park(table))));
        clauses.push(self.rekey(index, &orphans, moves));
    }

    /// Finds all the rows before it changes any, as they may trade keys.
    fn rekey(&self, index: usize, label: &str, moves: Rows) -> Clause {
        let table = &self.model.tables[index];
        let update = set("n", &leading(table, table.identity()), cells(table.identity()..));
        let all_found =
            "WITH collect([n, r]) AS found UNWIND found AS pair WITH pair[0] AS n, pair[1] AS r";
        Clause::each(moves, format!("MATCH {} {all_found} {update}", keyed(table, label)))
    }

    fn write(&self, index: usize, net: &Net, phases: &mut Phases) {
        let has_movable_references = !self.movable_references(index).is_empty();
        let mut groups: BTreeMap<(Write, Vec<usize>), Rows> = BTreeMap::new();
        let new = net.rows.values().filter(|(origin, _)| *origin == Origin::Nowhere).count();
        if !self.wary && new >= MANY_NEW {
            let rows = self.for_many_new(index);
            if new * rows.name_bytes_each() <= MAX_NAME_BYTES {
                groups.insert((Write::Create, Vec::new()), rows);
            }
        }
        for (origin, row) in net.rows.values() {
            let write = match origin {
                Origin::Nowhere if !self.wary => Write::Create,
                Origin::InPlace if !self.wary && !has_movable_references => Write::Update,
                _ => Write::Thorough,
            };
            groups.entry((write, row.unchanged())).or_default().push(row);
        }
        let table = &self.model.tables[index];
        for ((write, unchanged), rows) in groups {
            let assigned: Vec<usize> =
                (0..table.properties.len()).filter(|cell| !unchanged.contains(cell)).collect();
            match write {
                Write::Create => phases.writes.push(self.create(index, rows)),
                _ if table.ends.is_some() => {
                    self.update_join_rows(index, write, &assigned, rows, phases)
                }
                _ => self.update_vertices(index, write, &assigned[table.key..], rows, phases),
            }
        }
    }

    fn update_vertices(
        &self,
        index: usize,
        write: Write,
        assigned: &[usize],
        rows: Rows,
        phases: &mut Phases,
    ) {
        let (model, table) = (self.model, &self.model.tables[index]);
        let (vertex, update) = (keyed(table, &table.label), set_from_row(table, assigned));
        let mends = self.outbound[index].iter().map(|link| edges::mend(model, link));
        let among_assigned = |properties: BTreeSet<usize>| -> Vec<usize> {
            assigned.iter().copied().filter(|property| properties.contains(property)).collect()
        };
        let text = if write == Write::Thorough {
            let references = self.movable_references(index);
            let referenced = references.iter().flat_map(|from| &from.reference(model).referenced);
            let referenced = among_assigned(referenced.copied().collect());
            if !referenced.is_empty() {
                let changed =
                    where_changed(&table.names(&referenced), &set_from_row(table, &referenced));
                let release = steps(references.iter().map(|from| from.release(model)).collect());
                phases.moves.push(Clause::each(
                    rows.clone(),
                    format!("MATCH {vertex} {changed} {release}"),
                ));
            }
            format!("{update} {}", steps(self.adoptions(index).chain(mends).collect()))
        } else {
            let foreign = self.outbound[index].iter().flat_map(|link| &link.to.properties);
            match among_assigned(foreign.copied().collect()).as_slice() {
                [] => update,
                foreign => format!(
                    "{} {}",
                    where_changed(&table.names(foreign), &update),
                    steps(mends.collect())
                ),
            }
        };
        phases.writes.push(Clause::each(rows, format!("MERGE {vertex} {text}")));
    }

    fn update_join_rows(
        &self,
        index: usize,
        write: Write,
        assigned: &[usize],
        rows: Rows,
        phases: &mut Phases,
    ) {
        let (model, table) = (self.model, &self.model.tables[index]);
        if write == Write::Thorough {
            let waiting = node("o", &table.orphan_label(), &leading(table, table.key), cells(0..));
            phases.writes.push(Clause::each(
                rows.clone(),
                format!("MATCH {waiting} {}", edges::unpark(model, table)),
            ));
        }
        let text =
            edges::write_join_row(model, table, rows.width(), Some(&set_from_row(table, assigned)));
        phases.writes.push(Clause::each(rows, text));
    }

    fn adoptions(&self, index: usize) -> impl Iterator<Item = String> {
        self.inbound[index].iter().map(|from| from.adopt(self.model))
    }

    /// References to something other than the key, which an update can change without saying so.
    fn movable_references(&self, index: usize) -> Vec<Inbound<'a>> {
        let key = self.model.tables[index].key;
        let is_movable = |from: &Inbound| {
            from.reference(self.model).referenced.iter().any(|&property| property >= key)
        };
        self.inbound[index].iter().copied().filter(is_movable).collect()
    }
}

/// Tables mostly lose their oldest rows first, but to remove an edge ArcadeDB searches its vertex's from the newest.
fn gone(net: &Net) -> Rows {
    let mut rows = Rows::default();
    net.gone.iter().rev().for_each(|key| rows.push_cells(&[key]));
    rows
}

/// Each row is the old identity, then the new.
fn moves(net: &Net) -> Rows {
    let mut rows = Rows::default();
    for (key, (origin, _)) in &net.rows {
        if let Origin::At(from) = origin {
            rows.push_cells(&[from, key]);
        }
    }
    rows
}
