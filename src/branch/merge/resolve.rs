//! Combining a stale row's changes on main with those in the branch, column by column.

use super::check::{Reason, StaleRow};
use crate::branch::log::{Entry, Log, Op, Outcome};
use crate::branch::storage::ShadowId;
use crate::pg::Oid;
use crate::pg::value::Value;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Clone, Copy, PartialEq)]
pub enum Prefer {
    Main,
    Branch,
}

/// A table and a shadow.
type RowId = (Oid, ShadowId);
/// A transaction and a number in it.
type EntryId = (i64, i32);

#[derive(Default)]
pub struct Resolutions {
    skipped: FxHashSet<EntryId>,
    /// By table and shadow: the columns to leave as main has them.
    mains: FxHashMap<Oid, FxHashMap<ShadowId, Vec<usize>>>,
}

impl Resolutions {
    pub fn skips(&self, txn: i64, entry: &Entry) -> bool {
        self.skipped.contains(&(txn, entry.seq))
    }

    pub fn mains_columns(&self, log: &Log, entry: &Entry) -> Option<&[usize]> {
        let rows = self.mains.get(&entry.storage.table.oid())?;
        rows.get(&row_id(log, entry, entry.old())?.1).map(Vec::as_slice)
    }
}

fn row_id(log: &Log, entry: &Entry, row: &[Value]) -> Option<RowId> {
    let storage = &entry.storage;
    storage.shadow_of(log.content, log.view, row).map(|(shadow, _)| (storage.table.oid(), shadow))
}

/// What top-level statements did to one row.
#[derive(Default)]
struct History {
    assigned: FxHashSet<usize>,
    /// It was inserted, deleted, given another key, or written by a trigger in a statement's place. Such a write
    /// cannot be made to leave some columns alone.
    is_indivisible: bool,
    entries: Vec<EntryId>,
}

/// Marks the rows that remain in conflict. A replay of those has the branch win.
pub fn resolve(log: &Log, stale: &mut [StaleRow], prefer: Option<Prefer>) -> Resolutions {
    let histories = histories(
        log,
        &stale.iter().filter(|row| row.shadow.is_some()).map(StaleRow::relation).collect(),
    );
    let (mut resolutions, mut yielded) = (Resolutions::default(), Vec::new());
    for row in stale {
        let id = row.shadow.map(|shadow| (row.relation(), shadow));
        // A row that was only read, or that only triggers wrote, passes: the triggers run again on main's row.
        let Some((id, history)) = id
            .and_then(|id| Some((id, histories.get(&id)?)))
            .filter(|_| row.reason != Reason::Cascade)
        else {
            row.conflicts = row.reason == Reason::Cascade && prefer != Some(Prefer::Branch);
            continue;
        };
        match (row.reason, &row.branch_changed) {
            (Reason::Changed, Some(changed)) if !history.is_indivisible => {
                let is_contested = |position: &usize| {
                    changed.contains(position) && history.assigned.contains(position)
                };
                let (contested, mains): (Vec<usize>, Vec<usize>) =
                    row.main_changed.iter().copied().partition(is_contested);
                let kept =
                    if prefer == Some(Prefer::Main) { row.main_changed.clone() } else { mains };
                resolutions.mains.entry(id.0).or_default().insert(id.1, kept);
                if !contested.is_empty() && prefer.is_none() {
                    (row.conflicts, row.main_changed) = (true, contested);
                }
            }
            _ if prefer == Some(Prefer::Main) => yielded.push(id),
            (Reason::Deleted, None) if prefer.is_some() => yielded.push(id),
            (Reason::Changed, _) if prefer.is_some() => {}
            _ => row.conflicts = true,
        }
    }
    resolutions.skipped = entries_reaching(yielded, &histories);
    resolutions
}

/// The entries that wrote these rows, under any key that they had.
fn entries_reaching(
    mut rows: Vec<RowId>,
    histories: &FxHashMap<RowId, History>,
) -> FxHashSet<EntryId> {
    let mut rows_of = FxHashMap::<EntryId, Vec<RowId>>::default();
    for (&row, history) in
        histories.iter().filter(|(_, history)| !rows.is_empty() && history.is_indivisible)
    {
        history.entries.iter().for_each(|&entry| rows_of.entry(entry).or_default().push(row));
    }
    let mut entries = FxHashSet::default();
    while let Some(row) = rows.pop() {
        for &entry in histories[&row].entries.iter().filter(|&&entry| entries.insert(entry)) {
            rows.extend(rows_of.get(&entry).into_iter().flatten());
        }
    }
    entries
}

fn histories(log: &Log, tables: &FxHashSet<Oid>) -> FxHashMap<RowId, History> {
    let (mut histories, mut diverted) = (FxHashMap::<RowId, History>::default(), None);
    if tables.is_empty() {
        return histories;
    }
    log.for_each_entry(|statement, entry| {
        let (own, part) = ((statement.txn, entry.seq), statement.part(entry.step).1);
        if !statement.nested {
            diverted = (entry.outcome == Outcome::Diverted).then_some((own, statement.last_seq));
        }
        let stands_in_for = diverted.filter(|&((txn, _), last_seq)| {
            statement.nested && txn == statement.txn && entry.seq <= last_seq
        });
        if statement.nested && stands_in_for.is_none()
            || entry.outcome != Outcome::Written
            || !tables.contains(&entry.storage.table.oid())
        {
            return;
        }
        let [old, new] = [entry.keyed(part.op), entry.written()].map(|row| row_id(log, entry, row));
        for row in [old, new.filter(|_| new != old)].into_iter().flatten() {
            let history = histories.entry(row).or_default();
            history.assigned.extend(
                entry
                    .storage
                    .columns()
                    .iter()
                    .filter(|column| part.gives(column))
                    .map(|column| column.position),
            );
            history.is_indivisible |=
                part.op != Op::Update || old != new || stands_in_for.is_some();
            history.entries.push(stands_in_for.map_or(own, |(entry, _)| entry));
        }
    });
    histories
}
