//! The keys of a branch's shadows in one table, remembered from one transaction to the next until one is added.

use super::keys::Keys;
use super::{is_shadow, stores_with};
use crate::branch::record::Content;
use crate::branch::storage::{Layout, Storage};
use crate::branch::touched::Touches;
use crate::branch::version::{Subject, Version};
use crate::pg::backend::{Local, empty_map};
use crate::pg::tuple::{self, Dirty, Slot, View};
use crate::pg::{Oid, faults};
use pgrx::pg_sys::{FrozenTransactionId, TransactionId};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// After this many probes with no new shadow it is worth a try, and again at each multiple of `GROWTH`.
const FIRST_TRY: usize = 32;
const GROWTH: usize = 4;
const LAST_TRY: usize = 8192;
const ROWS_PER_PROBE: usize = 4;

/// A summary's own weight, in keys, and what a backend keeps in all: a few megabytes.
const OVERHEAD: usize = 64;
const MAX_WEIGHT: usize = 1 << 18;

type Summaries = FxHashMap<(Content, Oid), Rc<Summary>>;
static ALL: Local<RefCell<Summaries>> = Local::new(empty_map());
static WEIGHT: Local<Cell<usize>> = Local::cell(0);

pub struct Summary {
    content: Content,
    /// A migration, or storage that is made anew, brings another.
    layout: Rc<Layout>,
    version: Cell<Option<Version>>,
    probes: Cell<usize>,
    known: RefCell<Option<Known>>,
}

struct Known {
    keys: Keys,
    /// Of the transactions that wrote them, if all had committed.
    newest_writer: Option<TransactionId>,
}

fn add_weight(weight: usize) {
    WEIGHT.set(WEIGHT.get() + weight);
    if WEIGHT.get() > MAX_WEIGHT {
        ALL.take();
        WEIGHT.set(0);
    }
}

impl Summary {
    pub fn of(storage: &Storage, content: Content) -> Rc<Self> {
        let place = (content, storage.table.oid());
        let kept = ALL.borrow().get(&place).cloned();
        kept.filter(|kept| Rc::ptr_eq(&kept.layout, &storage.layout)).unwrap_or_else(|| {
            let (version, probes, known) = Default::default();
            let summary =
                Rc::new(Self { content, layout: storage.layout.clone(), version, probes, known });
            add_weight(OVERHEAD);
            ALL.borrow_mut().insert(place, summary.clone());
            summary
        })
    }

    fn is_current(&self) -> bool {
        self.version.get().is_some_and(Version::is_current)
    }

    /// Whether main's row is hidden, if it can tell, and how many keys it has.
    #[inline]
    pub fn hides(&self, row: Slot, view: View) -> Option<(bool, usize)> {
        let known = self.known.borrow();
        let Known { keys, newest_writer } =
            known.as_ref().filter(|_| self.is_current() && !view.takes_predicate_locks())?;
        let has_key = keys.contains(row, &self.layout.key);
        let is_sure =
            !has_key || keys.is_exact() && newest_writer.is_some_and(|writer| view.is_past(writer));
        is_sure.then_some((has_key, keys.count))
    }

    pub fn note_probe(&self, storage: &Storage, view: View) {
        if !self.is_current() {
            self.known.take();
            self.probes.set(0);
            self.version.set(Version::of(Subject::Shadows(self.content, storage.table.oid())));
            return;
        }
        let probes = self.probes.get().saturating_add(1);
        self.probes.set(probes);
        let is_due = (FIRST_TRY..=LAST_TRY).contains(&probes)
            && probes == FIRST_TRY * GROWTH.pow((probes / FIRST_TRY).ilog(GROWTH));
        let is_settled =
            || self.known.borrow().as_ref().is_some_and(|known| known.newest_writer.is_some());
        let is_eager = faults::switched_on("eager_summaries");
        if (is_due || is_eager) && !view.takes_predicate_locks() && !is_settled() {
            let known = self.read(storage, probes.max(FIRST_TRY) * ROWS_PER_PROBE);
            add_weight(known.as_ref().map_or(0, |known| known.keys.entries()));
            self.known.replace(known);
        }
    }

    /// `None` if the stores have more rows than this.
    fn read(&self, storage: &Storage, mut allowed: usize) -> Option<Known> {
        let (mut keys, dirty) = (Keys::new(storage), Dirty::new());
        let mut newest_writer = Some(FrozenTransactionId);
        for store in stores_with(Touches::ALL) {
            let mut rows = storage.all(store, dirty.view(), self.content);
            while let Some(row) = rows.forward() {
                allowed = allowed.checked_sub(1)?;
                if is_shadow(store, row) {
                    keys.add(row, &self.layout.stored_key);
                    let is_committed = dirty.inserter().is_none() && !row.is_written_by_me();
                    let later = |newest| {
                        if tuple::precedes(newest, row.writer()) { row.writer() } else { newest }
                    };
                    newest_writer = newest_writer.filter(|_| is_committed).map(later);
                }
            }
        }
        Some(Known { keys, newest_writer })
    }
}
