//! Finding the rows that have moved on main since the branch touched them.
//!
//! Tables go in the order of their OIDs and rows in the order of their keys, whether read or written, so two merges
//! lock what they share in the same order. The rows come straight from the heap, blind to privileges and policies.

use super::{cascade, failure};
use crate::branch::diff::{Diff, Survey};
use crate::branch::errors::outrun;
use crate::branch::log::Shape;
use crate::branch::record::{Branch, Content};
use crate::branch::storage::{ABSENT, NESTED, ShadowId, Storage, Store, Stored};
use crate::branch::touched::{self, Touches};
use crate::pg::heap::{self, KeyScan, Scan};
use crate::pg::indexing::IndexValues;
use crate::pg::memory::Scratch;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::{KeptRow, OwnedSlot, Row, Snapshot, View};
use crate::pg::value::Value;
use crate::pg::{Code, Error, Oid, backend, check_for_interrupts, faults, identity};
use pgrx::pg_sys::BTREE_AM_OID;
use rustc_hash::FxHashSet;
use std::cmp::Ordering;
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Changed,
    Deleted,
    Taken,
    Cascade,
}

pub struct StaleRow {
    pub table: Rc<Open>,
    /// The row as the branch knew it, which says who may hear of it.
    pub row: KeptRow,
    pub reason: Reason,
    /// Set if the branch wrote it.
    pub shadow: Option<ShadowId>,
    /// Positions. Once resolved as a conflict, only those that both sides changed.
    pub main_changed: Vec<usize>,
    /// `None` if the branch has no such row now.
    pub branch_changed: Option<Vec<usize>>,
    pub conflicts: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Each row stays as it was found until the transaction ends.
    Merge,
    Rebase,
    Report,
}

pub struct Check {
    content: Content,
    storages: Vec<Rc<Storage>>,
    purpose: Purpose,
    /// Taken once the tables are locked.
    snapshot: Snapshot,
}

pub struct Findings {
    pub stale: Vec<StaleRow>,
    /// The tables whose twin has no anchor of the branch.
    pub unanchored: FxHashSet<Oid>,
}

impl Check {
    pub fn new(branch: &Branch, mut purpose: Purpose) -> Self {
        let locks = purpose == Purpose::Merge;
        let open = |(relation, touches): (Oid, Touches)| {
            Storage::find(
                relation,
                if locks && touches.has_write() { Lock::Write } else { Lock::Read },
            )
        };
        let storages =
            touched::all(branch.content).into_iter().filter_map(open).map(Rc::new).collect();
        // A migration may have come first.
        backend::accept_changes();
        if let Some(branch) = Branch::named(&branch.name).filter(|_| locks) {
            refuse_if_broken(&branch);
        }
        // With nothing to write there is nothing to protect, and a mere reader must not come to hold row locks.
        if locks && touched::written(branch.content).is_empty() {
            purpose = Purpose::Report;
        }
        backend::next_command();
        Self { content: branch.content, storages, purpose, snapshot: Snapshot::latest() }
    }

    /// `found` sees each of the rows that is on main.
    pub fn run(&self, shapes: &[Shape], found: impl FnMut(&Storage, &[Value])) -> Vec<StaleRow> {
        self.visit(shapes, found, None).stale
    }

    /// The branch's diff comes from the same pass.
    pub fn run_with_diff(&self, branch: &Branch, shapes: &[Shape]) -> (Findings, Diff) {
        let mut survey = Survey::new(branch, self.snapshot.view());
        (self.visit(shapes, |_, _| (), Some(&mut survey)), survey.finish())
    }

    fn visit(
        &self,
        shapes: &[Shape],
        mut found: impl FnMut(&Storage, &[Value]),
        mut survey: Option<&mut Survey>,
    ) -> Findings {
        let (mut stale, mut unanchored) = (Vec::new(), FxHashSet::default());
        for storage in self.storages.iter().filter(|storage| !storage.table.is_view()) {
            let has_anchors = identity::sandboxed(storage.table.owner(), || {
                Table::new(self, storage, &mut stale, &mut found).check(survey.as_deref_mut())
            });
            unanchored.extend((!has_anchors).then(|| storage.table.oid()));
        }
        cascade::find(self.content, self.snapshot.view(), shapes, &mut stale);
        Findings { stale, unanchored }
    }
}

pub fn refuse_if_broken(branch: &Branch) {
    if let Some(problem) = &branch.problem {
        Error::new(Code::MERGE_FAILED, format!("merge_failed: branch \"{}\" cannot be replayed as it was written: {problem}", branch.name))
            .detail(failure::detail(Code::PREREQUISITE.0, problem).to_string())
            .hint("Discard the branch, or keep what still applies with ramal_rebase(branch, prefer => 'main') and look at its diff.")
            .raise();
    }
}

struct Table<'a> {
    check: &'a Check,
    storage: &'a Rc<Storage>,
    shared: Rc<Open>,
    stale: &'a mut Vec<StaleRow>,
    found: &'a mut dyn FnMut(&Storage, &[Value]),
    by_key: Option<KeyScan>,
    uniques: Vec<Unique>,
    slot: OwnedSlot,
    /// The snapshot that the replay will have, if it is older than the check's.
    transaction: Option<Snapshot>,
    _indexes: Vec<Open>,
}

/// A unique index other than the key's.
struct Unique {
    scan: Scan,
    values: IndexValues,
    key_count: usize,
    nulls_are_distinct: bool,
    columns: Option<Vec<usize>>,
}

impl<'a> Table<'a> {
    fn new(
        check: &'a Check,
        storage: &'a Rc<Storage>,
        stale: &'a mut Vec<StaleRow>,
        found: &'a mut dyn FnMut(&Storage, &[Value]),
    ) -> Self {
        let (table, view) = (*storage.table, check.snapshot.view());
        let is_key = |index: &&Open| Some(index.oid()) == storage.layout.key_index;
        let mut indexes = table.indexes();
        // A concurrent reindex may have replaced the key's since; it stays complete while the table is locked.
        indexes.retain(|index| {
            index.definition().indisunique
                && (index.definition().indisvalid || is_key(&index))
                && index.access_method() == BTREE_AM_OID
        });
        indexes.iter().for_each(|index| index.lock(Lock::Read));
        let unique = |index: &Open| Unique {
            scan: Scan::new(table, **index, view),
            values: IndexValues::new(**index),
            key_count: index.definition().indnkeyatts as usize,
            nulls_are_distinct: !index.definition().indnullsnotdistinct,
            columns: index.indexed_columns(),
        };
        Self {
            check,
            storage,
            shared: Rc::new(Open::pin(table.oid()).expect("an open table")),
            stale,
            found,
            by_key: indexes.iter().find(is_key).map(|index| KeyScan::new(table, **index, view)),
            uniques: indexes.iter().filter(|index| !is_key(index)).map(unique).collect(),
            slot: OwnedSlot::new(table),
            transaction: (check.purpose != Purpose::Report && backend::keeps_one_snapshot())
                .then(Snapshot::next_statement),
            _indexes: indexes,
        }
    }

    /// Returns whether it passed an anchor.
    fn check(mut self, mut survey: Option<&mut Survey>) -> bool {
        let (storage, content, view) =
            (self.storage, self.check.content, self.check.snapshot.view());
        let mut reads = storage.all(Store::Reads, view, content);
        let keep = |read: Stored| (read.tag.kind, KeptRow::new(*storage.table, &read.row));
        let mut reads =
            std::iter::from_fn(|| reads.forward().map(|read| keep(storage.stored(read))))
                .peekable();
        let scratch = Scratch::new();
        // Takes all the fingerprints of the next key that was read, if that compares to `limit` as `last` at most.
        let mut next_reads = |limit: Option<&[Value]>, last: Ordering| {
            let first = reads.next_if(|(_, read)| {
                limit.is_none_or(|limit| storage.compare_keys(read, limit) <= last)
            })?;
            let mut same = vec![first];
            while let Some(more) =
                reads.next_if(|(_, read)| storage.compare_keys(read, &same[0].1).is_eq())
            {
                same.push(more);
            }
            Some(same)
        };
        let has_anchors = storage.for_each_written(content, view, |shadow, twin| {
            while let Some(reads) = next_reads(Some(&shadow.row), Ordering::Less) {
                scratch.fresh(|| self.examine(&reads, None, None));
            }
            let reads = next_reads(Some(&shadow.row), Ordering::Equal).unwrap_or_default();
            self.examine(&reads, Some(shadow), twin.map(|twin| &twin.row));
            survey.iter_mut().for_each(|survey| survey.add(storage, shadow, twin));
        });
        while let Some(reads) = next_reads(None, Ordering::Equal) {
            scratch.fresh(|| self.examine(&reads, None, None));
        }
        has_anchors
    }

    /// `reads` come with their flags.
    fn examine(&mut self, reads: &[(i32, KeptRow)], shadow: Option<&Stored>, twin: Option<&Row>) {
        check_for_interrupts();
        let storage = self.storage;
        let touches = reads
            .iter()
            .map(|(flags, row)| (flags & ABSENT == 0, &row[..]))
            .chain(shadow.map(|shadow| (shadow.image().is_some(), &shadow.row[..])));
        let (was_there, first) = touches.clone().next().expect("a read or a write");
        let on_main = self.on_main(first, shadow.is_some());
        on_main.iter().for_each(|row| (self.found)(storage, row));
        let mut main_changed = Vec::new();
        for (row, (_, image)) in on_main.iter().flat_map(|row| {
            touches.clone().filter(|(there, _)| *there).map(move |touch| (row, touch))
        }) {
            main_changed.extend(storage.differences(image, row).map(|column| column.position));
        }
        main_changed.sort_unstable();
        main_changed.dedup();
        let reason = match on_main {
            None if touches.clone().any(|(there, _)| there) => Reason::Deleted,
            Some(_) if reads.iter().any(|(flags, _)| flags & NESTED != 0) => Reason::Cascade,
            Some(_) if touches.clone().any(|(there, _)| !there) => Reason::Taken,
            _ if twin.is_some_and(|twin| {
                self.has_unique_rival(twin, shadow.and_then(Stored::image))
            }) =>
            {
                Reason::Taken
            }
            _ if !main_changed.is_empty() => Reason::Changed,
            _ => return,
        };
        self.stale.push(StaleRow {
            table: self.shared.clone(),
            row: KeptRow::new(
                *storage.table,
                twin.filter(|_| !was_there).map_or(first, |twin| twin),
            ),
            reason,
            // Of a key's two shadows, the one that its history is kept under.
            shadow: shadow
                .and_then(|_| {
                    storage.shadow_of(self.check.content, self.check.snapshot.view(), first)
                })
                .map(|(id, _)| id),
            main_changed,
            branch_changed: twin.map(|twin| {
                storage.differences(first, twin).map(|column| column.position).collect()
            }),
            conflicts: false,
        });
    }

    /// Main's row with this row's key.
    fn on_main(&mut self, row: &[Value], written: bool) -> Option<Row> {
        let storage = self.storage;
        let mut found = self.by_key.as_mut()?.find(&storage.key(row).collect::<Row>())?;
        if self.check.purpose == Purpose::Merge && !faults::switched_on("no_row_locks") {
            found = heap::lock_row(*storage.table, found.tid(), written, &self.slot)?;
        }
        let current = Some(storage.row_of(found, 0))
            .filter(|current| storage.compare_keys(current, row).is_eq())?;
        // Stale wins over this, where the values differ too: running the transaction again would not help.
        let is_unseen = written
            && self
                .transaction
                .as_ref()
                .is_some_and(|snapshot| snapshot.view().predates(found.writer()));
        if is_unseen
            && (self.check.purpose == Purpose::Rebase
                || storage.differences(&current, row).next().is_none())
        {
            outrun("a row of the branch was updated after this transaction's snapshot was taken")
                .raise();
        }
        Some(current)
    }

    /// Whether a row of main's that the branch leaves alone has a unique value that the branch gave this row.
    fn has_unique_rival(&mut self, row: &Row, before: Option<&Row>) -> bool {
        let (storage, check) = (self.storage, self.check);
        self.uniques.iter_mut().any(|unique| {
            let is_indexed = |position| {
                unique.columns.as_ref().is_none_or(|columns| columns.contains(&position))
            };
            if before.is_some_and(|before| {
                !storage.columns().iter().any(|column| {
                    is_indexed(column.position)
                        && !column.same_bytes(before[column.position], row[column.position])
                })
            }) {
                return false;
            }
            let slot = OwnedSlot::new(*storage.table);
            let Some(values) = unique.values.of(slot.store(*storage.table, row)) else {
                return false;
            };
            let values = &values[..unique.key_count];
            !(unique.nulls_are_distinct && values.contains(&None))
                && unique
                    .scan
                    .find(values, |rival| {
                        !is_written(
                            storage,
                            check.content,
                            check.snapshot.view(),
                            &storage.row_of(rival, 0),
                            |_| true,
                        )
                    })
                    .is_some()
        })
    }
}

/// Whether the branch has updated or deleted this row of main's.
pub fn is_written(
    storage: &Storage,
    content: Content,
    view: View,
    row: &[Value],
    was_like: impl Fn(&Row) -> bool,
) -> bool {
    let had_row = |shadow| storage.stored(shadow).image().is_some_and(&was_like).then_some(());
    storage.has_key()
        && storage
            .heap(Store::Shadows)
            .find_map(view, &storage.prefix(content, row), had_row)
            .is_some()
}

impl StaleRow {
    pub fn relation(&self) -> Oid {
        self.table.oid()
    }
}
