//! Combining a stale row's changes on main with those in the branch, column by column.

use super::check::{Reason, StaleRow};
use crate::branch::log::{Entry, Log, Op};
use crate::branch::storage::Store;
use crate::pg::Oid;
use crate::pg::tuple::Tid;
use crate::pg::value::Value;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Clone, Copy, PartialEq)]
pub enum Prefer {
    Main,
    Branch,
}

pub enum Resolution {
    /// Leave out every write to the row.
    Skip,
    /// Leave these columns as main has them.
    KeepMains(Vec<usize>),
}

/// By table and shadow.
#[derive(Default)]
pub struct Resolutions(FxHashMap<Oid, FxHashMap<Tid, Resolution>>);

impl Resolutions {
    pub fn of(&self, log: &Log, entry: &Entry, op: Op) -> Option<&Resolution> {
        let rows = self.0.get(&entry.storage.table.oid())?;
        rows.get(&shadow_of(log, entry, entry.keyed(op))?)
    }
}

fn shadow_of(log: &Log, entry: &Entry, row: &[Value]) -> Option<Tid> {
    let storage = &entry.storage;
    storage
        .scan(Store::Shadows, log.view)
        .find(&storage.prefix(log.content, row), |_| true)
        .map(|shadow| shadow.tid())
}

/// Marks the rows that remain in conflict. A replay of those has the branch win.
pub fn resolve(log: &Log, stale: &mut [StaleRow], prefer: Option<Prefer>) -> Resolutions {
    let assigned = assigned_columns(log, stale);
    let mut resolutions = Resolutions::default();
    for row in stale {
        // A row that was only read, or that only triggers wrote, passes: the triggers run again on main's row.
        let Some((shadow, assigned)) =
            row.shadow.and_then(|shadow| Some((shadow, assigned.get(&(row.relation(), shadow))?)))
        else {
            row.conflicts = row.reason == Reason::Cascade && prefer != Some(Prefer::Branch);
            continue;
        };
        let resolution = match (row.reason, &row.branch_changed) {
            (Reason::Changed, Some(changed)) => {
                let is_contested =
                    |position: &usize| changed.contains(position) && assigned.contains(position);
                let (contested, mains): (Vec<usize>, Vec<usize>) =
                    row.main_changed.iter().copied().partition(is_contested);
                let kept =
                    if prefer == Some(Prefer::Main) { row.main_changed.clone() } else { mains };
                if !contested.is_empty() && prefer.is_none() {
                    (row.conflicts, row.main_changed) = (true, contested);
                }
                Some(Resolution::KeepMains(kept))
            }
            _ if prefer == Some(Prefer::Main) => Some(Resolution::Skip),
            (Reason::Deleted, None) if prefer.is_some() => Some(Resolution::Skip),
            (Reason::Changed, None) if prefer.is_some() => None,
            _ => {
                row.conflicts = true;
                None
            }
        };
        resolutions
            .0
            .entry(row.relation())
            .or_default()
            .extend(resolution.map(|resolution| (shadow, resolution)));
    }
    resolutions
}

/// For each stale row that a top-level statement wrote, the columns that such statements gave values.
fn assigned_columns(log: &Log, stale: &[StaleRow]) -> FxHashMap<(Oid, Tid), FxHashSet<usize>> {
    let wanted: FxHashSet<(Oid, Tid)> =
        stale.iter().filter_map(|row| Some((row.relation(), row.shadow?))).collect();
    let tables: FxHashSet<Oid> = wanted.iter().map(|&(relation, _)| relation).collect();
    let mut assigned = FxHashMap::<_, FxHashSet<usize>>::default();
    if tables.is_empty() {
        return assigned;
    }
    log.for_each_entry(|statement, entry| {
        let (relation, part) = (entry.storage.table.oid(), statement.part(entry.step).1);
        if statement.nested || !tables.contains(&relation) {
            return;
        }
        // An update that changes the key writes two.
        let rows = [entry.keyed(part.op), entry.written()]
            .map(|row| shadow_of(log, entry, row).map(|shadow| (relation, shadow)));
        for row in rows.into_iter().flatten().filter(|row| wanted.contains(row)) {
            assigned.entry(row).or_default().extend(
                entry
                    .storage
                    .columns()
                    .iter()
                    .filter(|column| part.gives(column))
                    .map(|column| column.position),
            );
        }
    });
    assigned
}
