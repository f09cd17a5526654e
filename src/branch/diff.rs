//! The net change that a branch makes to each row.

use super::log::Log;
use super::record::Branch;
use super::storage::{NESTED, Storage, Store, Stored};
use super::touched;
use crate::pg::check_for_interrupts;
use crate::pg::memory::Scratch;
use crate::pg::relation::Lock;
use crate::pg::tuple::{Tid, View};
use crate::pg::value::Value;
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// Its values live as long as the call that it is passed to.
pub struct Change<'a> {
    pub storage: &'a Rc<Storage>,
    pub before: Option<&'a [Value]>,
    pub after: Option<&'a [Value]>,
    /// A trigger or a cascade made it.
    pub nested: bool,
}

impl Change<'_> {
    pub fn kind(&self) -> &'static str {
        match (self.before, self.after) {
            (None, _) => "created",
            (_, None) => "deleted",
            _ => "updated",
        }
    }

    pub fn row(&self) -> &[Value] {
        self.after.or(self.before).expect("a row on one side")
    }
}

/// Where each changed row is, in order of first touch: 32 bytes a row, whatever its size.
pub struct Diff {
    storages: Vec<Rc<Storage>>,
    places: Vec<Place>,
    /// Rows that were written, but ended as they began.
    pub cancelled: u64,
}

struct Place {
    order: (u32, i32),
    storage: u32,
    /// The shadow, if it has main's row.
    before: Option<Tid>,
    after: Option<Tid>,
    nested: bool,
}

/// A diff in the making, for whoever visits each written key anyway.
pub struct Survey {
    ranks: FxHashMap<i64, u32>,
    diff: Diff,
}

impl Survey {
    pub fn new(branch: &Branch, view: View) -> Self {
        let diff = Diff { storages: Vec::new(), places: Vec::new(), cancelled: 0 };
        Self { ranks: Log::open(branch.content, view).ranks(), diff }
    }

    /// Takes the keys table by table.
    pub fn add(&mut self, storage: &Rc<Storage>, shadow: &Stored, twin: Option<&Stored>) {
        let Diff { storages, places, cancelled } = &mut self.diff;
        let is_changed = match (shadow.image(), twin) {
            (Some(before), Some(after)) => storage.differences(before, &after.row).next().is_some(),
            (before, after) => before.is_some() || after.is_some(),
        };
        if !is_changed {
            *cancelled += 1;
            return;
        }
        if storages.last().is_none_or(|last| !Rc::ptr_eq(last, storage)) {
            storages.push(storage.clone());
        }
        places.push(Place {
            order: (self.ranks.get(&shadow.tag.txn).copied().unwrap_or(0), shadow.tag.seq),
            storage: storages.len() as u32 - 1,
            before: shadow.image().map(|_| shadow.tid),
            after: twin.map(|twin| twin.tid),
            nested: shadow.tag.kind & NESTED != 0,
        });
    }

    pub fn finish(mut self) -> Diff {
        self.diff.places.sort_unstable_by_key(|place| place.order);
        self.diff
    }
}

impl Diff {
    /// `view` must keep the rows alive for as long as the result is used.
    pub fn of(branch: &Branch, view: View) -> Self {
        let storages: Vec<_> = touched::written(branch.changes())
            .into_iter()
            .filter_map(|relation| Storage::find(relation, Lock::Read))
            .map(Rc::new)
            .collect();
        let mut survey = Survey::new(branch, view);
        for storage in &storages {
            storage.for_each_written(branch.changes(), view, |shadow, twin| {
                survey.add(storage, shadow, twin)
            });
        }
        survey.finish()
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn for_each(&self, mut visit: impl FnMut(Change)) {
        self.take_while(|change| {
            visit(change);
            true
        });
    }

    pub fn take_while(&self, mut visit: impl FnMut(Change) -> bool) {
        let slots: Vec<_> = self
            .storages
            .iter()
            .map(|storage| [Store::Shadows, Store::Twin].map(|store| storage.slot(store)))
            .collect();
        let scratch = Scratch::new();
        self.places.iter().all(|place| {
            check_for_interrupts();
            let (storage, [shadow_slot, twin_slot]) =
                (&self.storages[place.storage as usize], &slots[place.storage as usize]);
            let row = |store, tid, slot| storage.unpack(storage.fetch(store, tid, slot));
            let before = place.before.map(|tid| row(Store::Shadows, tid, shadow_slot));
            let after = place.after.map(|tid| row(Store::Twin, tid, twin_slot));
            let (before, after) = (before.as_deref(), after.as_deref());
            scratch.fresh(|| visit(Change { storage, before, after, nested: place.nested }))
        });
    }
}
