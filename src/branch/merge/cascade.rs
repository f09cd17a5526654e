//! Finding the rows that a replay's cascades would reach although the branch never touched them.

use super::check::{Reason, StaleRow, is_written};
use crate::branch::log::{self, Entry, Log, Op, Outcome, Shape};
use crate::branch::record::Content;
use crate::branch::storage::Storage;
use crate::pg::relation::{Lock, Open, Trigger};
use crate::pg::tuple::{KeptRow, OwnedSlot, Tid, View};
use crate::pg::value::Value;
use crate::pg::{Oid, heap, identity, spi};
use pgrx::pg_sys::{self, F_RI_FKEY_CASCADE_DEL, F_RI_FKEY_SETDEFAULT_DEL, F_RI_FKEY_SETNULL_DEL};
use rustc_hash::{FxHashMap, FxHashSet};
use std::rc::Rc;

const ON_DELETE: [u32; 3] =
    [F_RI_FKEY_CASCADE_DEL, F_RI_FKEY_SETNULL_DEL, F_RI_FKEY_SETDEFAULT_DEL];
const ON_UPDATE: [u32; 3] = [
    pg_sys::F_RI_FKEY_CASCADE_UPD,
    pg_sys::F_RI_FKEY_SETNULL_UPD,
    pg_sys::F_RI_FKEY_SETDEFAULT_UPD,
];

/// Whether a trigger with this function carries out a foreign key's action.
pub fn is_action(function: Oid) -> bool {
    ON_DELETE.iter().chain(&ON_UPDATE).any(|&action| action == function.to_u32())
}

/// A foreign key that acts on its children, seen from the parent.
struct Action {
    op: Op,
    /// Whether it acts only for a replica, or only for others; `None` if for both.
    for_replica: Option<bool>,
    parent_columns: Vec<String>,
    child_columns: Vec<String>,
    child_owner: Oid,
    children: String,
    plan: spi::KeptPlan,
}

/// The parents are locked by now, so no child can be added.
pub fn find(content: Content, view: View, shapes: &[Shape], stale: &mut Vec<StaleRow>) {
    let parents: FxHashSet<Oid> = shapes
        .iter()
        .filter(|shape| shape.op != Op::Insert)
        .flat_map(|shape| shape.relations.iter().copied())
        .collect();
    let mut actions: FxHashMap<Oid, Vec<Action>> =
        parents.into_iter().map(|parent| (parent, actions_of(parent))).collect();
    actions.retain(|_, actions| !actions.is_empty());
    if actions.is_empty() {
        return;
    }
    let (log, mut seen, mut tables) =
        (Log::open(content, view), FxHashSet::default(), FxHashMap::default());
    let mut replicas = FxHashMap::default();
    log.for_each_entry(|statement, entry| {
        let op = statement.part(entry.step).1.op;
        // The settings of a trigger's statement are not logged, and its function may have changed them.
        let as_replica = (!statement.nested).then(|| {
            *replicas
                .entry(statement.settings)
                .or_insert_with(|| log::settings::are_a_replicas(content, statement.settings))
        });
        let actions = actions
            .get(&entry.storage.table.oid())
            .into_iter()
            .flatten()
            .filter(|action| action.op == op && entry.outcome == Outcome::Written)
            .filter(|action| {
                action.for_replica.zip(as_replica).is_none_or(|(only, is)| only == is)
            });
        for (action, (relation, tid)) in actions.flat_map(|action| {
            action.children_of(entry).into_iter().map(move |child| (action, child))
        }) {
            let table = tables.entry(relation).or_insert_with(|| {
                Rc::new(Open::new(relation, Lock::Read).expect("a table that was just read"))
            });
            let slot = OwnedSlot::new(***table);
            let mut row =
                heap::fetch(***table, tid, &slot).expect("a row that was just read").row();
            row.push(None);
            if !log
                .storage(relation)
                .is_some_and(|storage| action.was_dealt_with(&storage, content, view, &row))
                && seen.insert((relation, tid))
            {
                let (table, row) = (table.clone(), KeptRow::new(***table, &row));
                stale.push(StaleRow {
                    table,
                    row,
                    reason: Reason::Cascade,
                    shadow: None,
                    main_changed: Vec::new(),
                    branch_changed: None,
                    conflicts: false,
                });
            }
        }
    });
}

fn actions_of(parent: Oid) -> Vec<Action> {
    let triggers =
        Open::new(parent, Lock::Read).map(|parent| parent.triggers()).unwrap_or_default();
    let action = |trigger: &Trigger| {
        let op =
            if ON_DELETE.contains(&trigger.function.to_u32()) { Op::Delete } else { Op::Update };
        let sql = "SELECT CASE tgenabled WHEN 'R' THEN true WHEN 'O' THEN false END FROM pg_trigger
                   WHERE (tgrelid, tgconstraint, tgfoid) = ($1, $2, $3)";
        let for_replica =
            spi::catalog(sql).bind(parent).bind(trigger.constraint).bind(trigger.function).value();
        let read = |row: &spi::Row| Action {
            op,
            for_replica,
            parent_columns: row.get(0),
            child_owner: row.get(1),
            children: row.get(2),
            child_columns: row.get(3),
            plan: Default::default(),
        };
        spi::catalog(include_str!("children.sql")).bind(trigger.constraint).first(read)
    };
    triggers
        .iter()
        .filter(|trigger| is_action(trigger.function) && !trigger.disabled)
        .filter_map(action)
        .collect()
}

impl Action {
    /// Whether the branch wrote this child while it had the parent that it has now.
    fn was_dealt_with(
        &self,
        storage: &Storage,
        content: Content,
        view: View,
        child: &[Value],
    ) -> bool {
        is_written(storage, content, view, child, |then| {
            !storage
                .differences(then, child)
                .any(|column| self.child_columns.contains(&column.name))
        })
    }

    fn children_of(&self, entry: &Entry) -> Vec<(Oid, Tid)> {
        let storage: &Storage = &entry.storage;
        let columns: Vec<_> =
            self.parent_columns.iter().filter_map(|name| storage.column_named(name)).collect();
        let (old, new) = (entry.old(), entry.written());
        if self.op == Op::Update
            && columns
                .iter()
                .all(|column| column.same_bytes(old[column.position], new[column.position]))
        {
            return Vec::new();
        }
        let query = columns.iter().fold(spi::sql(&self.children), |query, column| {
            query.bind_as(column.declared_type, old[column.position])
        });
        // As Postgres's own check does it: as the child's owner, and past its policies.
        identity::sandboxed(self.child_owner, || {
            query.latest().keeping(&self.plan).rows(|row| (row.get(0), row.get(1)))
        })
    }
}
