//! The rows that a merge changed, each as it was and as it landed.

use crate::branch::diff::Diff;
use crate::branch::errors::unsupported;
use crate::branch::log::{Log, Op};
use crate::branch::merge::finder::Finder;
use crate::branch::record::Branch;
use crate::branch::storage::Storage;
use crate::pg::column::Column;
use crate::pg::tuple::{KeptRow, Tid, View};
use crate::pg::value::Value;
use crate::pg::{Oid, catalog};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

/// One row's landed change.
pub struct Landed {
    pub storage: Rc<Storage>,
    pub before: Option<KeptRow>,
    pub after: Option<KeptRow>,
    pub nested: bool,
    /// For an update, the columns that it changed.
    pub changed: Vec<Column>,
    /// Main has moved on from it, so it is left alone.
    pub abandoned: bool,
    pub is_left_to_triggers: bool,
}

impl Landed {
    /// Under the key that the merge left it with, or under its old one once that has been restored.
    pub fn find(&self, finder: &mut Finder) -> Option<Tid> {
        [&self.after, &self.before]
            .into_iter()
            .flatten()
            .find_map(|row| finder.find(&self.storage, row).map(|(tid, _)| tid))
    }

    /// A row with the key that it has now.
    pub fn subject(&self) -> &[Value] {
        self.after.as_ref().or(self.before.as_ref()).expect("a row on one side")
    }
}

pub fn root(storage: &Storage) -> Oid {
    catalog::with_ancestors(storage.table.oid())[0]
}

/// Latest first.
pub fn landed_rows(merged: &Branch, view: View) -> Vec<Landed> {
    let mut rows = Vec::new();
    Diff::of(merged, view).for_each(|change| {
        if change.nested && change.before.is_none() {
            return;
        }
        if !change.storage.has_key() {
            unsupported(&format!(
                "reverting a change to {}, which has no key,",
                change.storage.table.name()
            ))
            .hint("Undo it by hand on main.")
            .raise();
        }
        let [before, after] = [change.before, change.after]
            .map(|row| row.map(|row| KeptRow::new(*change.storage.table, row)));
        rows.push(Landed {
            storage: change.storage.clone(),
            before,
            after,
            nested: change.nested,
            changed: Vec::new(),
            abandoned: false,
            is_left_to_triggers: false,
        });
    });
    join_key_changes(merged, view, &mut rows);
    for row in &mut rows {
        let sides = row.before.as_ref().zip(row.after.as_ref());
        row.changed = sides
            .into_iter()
            .flat_map(|(before, after)| row.storage.differences(before, after))
            .cloned()
            .collect();
    }
    rows.reverse();
    rows
}

/// A change of key landed as a deleted row and a created one. Undone as such, it would cascade as a delete.
fn join_key_changes(merged: &Branch, view: View, rows: &mut Vec<Landed>) {
    let identity = |storage: &Storage, row: &[Value]| {
        let key = storage
            .key_columns()
            .filter_map(|column| Some(column.bytes(&row[column.position]?).to_vec()));
        (root(storage), key.collect::<Vec<_>>())
    };
    let mut origins = FxHashMap::default();
    Log::open(merged.content, view).for_each_entry(|statement, entry| {
        if statement.part(entry.step).1.op == Op::Update
            && entry.storage.compare_keys(entry.old(), entry.written()).is_ne()
        {
            let old = identity(&entry.storage, entry.old());
            let origin = origins.remove(&old).unwrap_or(old);
            origins.insert(identity(&entry.storage, entry.written()), origin);
        }
    });
    let deleted =
        rows.iter().enumerate().filter(|(_, row)| row.after.is_none() && !origins.is_empty());
    let deleted: FxHashMap<_, usize> = deleted
        .filter_map(|(at, row)| Some((identity(&row.storage, row.before.as_ref()?), at)))
        .collect();
    for at in 0..rows.len() {
        let created =
            rows[at].after.as_ref().filter(|_| rows[at].before.is_none() && !deleted.is_empty());
        if let Some(&origin) = created
            .and_then(|created| deleted.get(origins.get(&identity(&rows[at].storage, created))?))
        {
            let before = rows[origin].before.take().map(|before| {
                KeptRow::new(
                    *rows[at].storage.table,
                    &rows[at].storage.reshaped(&rows[origin].storage, &before),
                )
            });
            rows[at].before = before;
        }
    }
    // A row that a cascade gave a new key is left to the cascade.
    let moved: FxHashSet<_> = origins.into_values().collect();
    rows.retain(|row| match (&row.before, &row.after) {
        (Some(before), None) => !row.nested || !moved.contains(&identity(&row.storage, before)),
        (before, after) => before.is_some() || after.is_some(),
    });
}
