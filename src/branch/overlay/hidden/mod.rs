//! Whether a row of main's is hidden by a shadow.
//!
//! A scan begins by probing an index for each row. Each probe also pays for reading a few shadows into memory; once
//! all are there, the probes stop. So neither a long scan nor a large branch costs more than it must. Many short
//! scans pay for a [`Summary`] in the same way.

mod keys;
mod loader;
mod summary;

pub use summary::Summary;

use super::side;
use super::table::Table;
use crate::branch::storage::{self, Storage, Store};
use crate::branch::touched::{self, Touch, Touches};
use crate::pg::memory;
use crate::pg::tuple::{Dirty, Row, Slot, View};
use crate::pg::value::{ToSql, Value};
use keys::Keys;
use loader::{Loader, Progress};
use pgrx::pg_sys::{self, SnapshotType};

#[derive(Clone, Copy)]
pub struct Pace {
    probes_before_loading: u32,
    /// Under SERIALIZABLE, loading conflicts with every write of the branch's rows in the table.
    probes_before_locking: u32,
    shadows_per_probe: usize,
    /// The scan has to pass all the branch's rows anyway: see [`Hider::awaits_twin`].
    passes_twin: bool,
}

impl Pace {
    pub const ONE_ROW: Self = Self {
        probes_before_loading: u32::MAX,
        probes_before_locking: u32::MAX,
        shadows_per_probe: 0,
        passes_twin: false,
    };
    /// By a thousand rows Postgres too tends to lock the whole table.
    pub const INDEX_SCAN: Self = Self {
        probes_before_loading: 4,
        probes_before_locking: 1000,
        shadows_per_probe: 8,
        passes_twin: false,
    };
    pub const TABLE_SCAN: Self = Self {
        probes_before_loading: 1,
        probes_before_locking: 1,
        shadows_per_probe: 256,
        passes_twin: true,
    };

    fn is_time_to_load(self, probes: u32, view: View) -> bool {
        match view.takes_predicate_locks() {
            true => probes >= self.probes_before_locking,
            false => view.is_mvcc() && probes >= self.probes_before_loading,
        }
    }
}

/// Past that, the probes go on.
const MAX_ENTRIES: usize = 3 << 20;

/// The stores that can have a shadow. The twin is first, so that no reader misses one that is just moving out of it.
fn stores_with(touches: Touches) -> impl Iterator<Item = Store> {
    let all = [(Store::Twin, Touch::Created), (Store::Shadows, Touch::Written)];
    all.into_iter().filter(move |&(_, touch)| touches.has(touch)).map(|(store, _)| store)
}

#[inline]
fn is_shadow(store: Store, row: Slot) -> bool {
    !matches!(store, Store::Twin) || storage::is_created(row)
}

/// Lives in a memory context, and owns no Rust memory but through it.
pub struct Hider {
    table: &'static Table,
    context: pg_sys::MemoryContext,
    probes: u32,
    pace: Pace,
    /// As of a snapshot that holds still.
    touches: Option<(View, Touches)>,
    loader: Option<Loader>,
    keys: *mut Keys,
    /// Set once `keys` has all that this snapshot sees.
    loaded_for: Option<View>,
    /// Set while it lacks only those of the twin.
    awaits_twin_for: Option<View>,
    summarized: usize,
}

impl Hider {
    pub fn new(table: &'static Table, pace: Pace) -> Self {
        // SAFETY: reads the backend's state.
        let context = unsafe { pg_sys::CurrentMemoryContext };
        Self {
            table,
            context,
            probes: 0,
            pace,
            touches: None,
            loader: None,
            keys: std::ptr::null_mut(),
            loaded_for: None,
            awaits_twin_for: None,
            summarized: 0,
        }
    }

    #[inline]
    pub fn hides(&mut self, storage: &Storage, row: Slot, view: View) -> bool {
        if self.loaded_for == Some(view) {
            // SAFETY: the keys live as long as this scan's memory context.
            let keys = unsafe { &*self.keys };
            match keys.contains(row, &storage.layout.key) {
                false => return false,
                true if keys.is_exact() => return true,
                true => {}
            }
        }
        if !storage.has_key() {
            return false;
        }
        let (hides, probed) = self.look_up(storage, row, view);
        // Not in `look_up`, whose values an error in the loading would never drop.
        if let Some(touches) = probed {
            self.probes = self.probes.saturating_add(1);
            if self.pace.is_time_to_load(self.probes, view) {
                memory::within(self.context, || self.load_some(storage, view, touches));
            }
        }
        hides
    }

    /// Whether the scan is to pass the whole twin now, through `load_from_twin`, so that one pass serves both.
    #[inline]
    pub fn awaits_twin(&self) -> bool {
        self.awaits_twin_for.is_some()
    }

    /// It will not begin to await the twin.
    pub fn keep_order(&mut self) {
        self.pace.passes_twin = false;
    }

    /// Takes each row that the scan finds in the twin, and `None` after the last.
    #[inline]
    pub fn load_from_twin(&mut self, storage: &Storage, row: Option<Slot>) {
        // SAFETY: the keys live as long as this scan's memory context.
        let Some(keys) = unsafe { self.keys.as_mut() }.filter(|_| self.awaits_twin()) else {
            return;
        };
        match row {
            None => self.loaded_for = self.awaits_twin_for.take(),
            Some(row) if storage::is_created(row) => {
                keys.add(row, &storage.layout.stored_key);
                self.give_up_if_full();
            }
            Some(_) => {}
        }
    }

    /// How many shadows it has come to know of.
    pub fn known(&self) -> usize {
        // SAFETY: the keys live as long as this scan's memory context.
        unsafe { self.keys.as_ref() }.map_or(self.summarized, |keys| keys.count)
    }

    /// With the touches that it went by, if it took a probe that pays for loading.
    fn look_up(&mut self, storage: &Storage, row: Slot, view: View) -> (bool, Option<Touches>) {
        // SAFETY: the snapshot is live.
        let kind = unsafe { (*view.raw()).snapshot_type };
        if kind == SnapshotType::SNAPSHOT_ANY {
            return (false, None);
        }
        let summary = self.table.summary(storage);
        if let Some((hides, count)) = summary.hides(row, view) {
            self.summarized = count;
            return (hides, None);
        }
        let key = storage.layout.key.iter().map(|&position| row.get(position));
        let prefix: Row = std::iter::once(self.table.content.to_sql()).chain(key).collect();
        if kind == SnapshotType::SNAPSHOT_DIRTY {
            return (probe_dirty(storage, &prefix, view), None);
        }
        let touches = self.touches(view);
        let found = stores_with(touches).any(|store| has_shadow(storage, store, &prefix, view));
        summary.note_probe(storage, view);
        (found, Some(touches))
    }

    fn touches(&mut self, view: View) -> Touches {
        // SERIALIZABLE needs the predicate locks of a probe that finds nothing.
        if !view.is_mvcc() || view.takes_predicate_locks() {
            return Touches::ALL;
        }
        let known = self.touches.filter(|&(of, _)| of == view).map(|(_, touches)| touches);
        let touches =
            known.unwrap_or_else(|| touched::of(self.table.content, self.table.rel.oid()));
        self.touches = Some((view, touches));
        touches
    }

    fn load_some(&mut self, storage: &Storage, view: View, touches: Touches) {
        if self.keys.is_null() {
            self.keys = memory::owned(Keys::new(storage));
            // A cursor that turns around must meet the rows in one order.
            self.pace.passes_twin = self.pace.passes_twin && !side::any_query_scrolls();
            self.loader = Some(Loader::new(self.table.content, view, touches));
        }
        let Some(loader) = &mut self.loader else { return };
        // SAFETY: the keys were just checked for.
        let keys = unsafe { &mut *self.keys };
        // SAFETY: the frames above belong to a scan's wrapper, and hold nothing that an abort must drop.
        match unsafe { loader.read(storage, keys, self.pace) } {
            Progress::Partial => self.give_up_if_full(),
            Progress::UpToTwin => (self.awaits_twin_for, self.loader) = (Some(loader.view), None),
            Progress::Complete => (self.loaded_for, self.loader) = (Some(loader.view), None),
        }
    }

    fn give_up_if_full(&mut self) {
        // SAFETY: the keys live as long as this scan's memory context.
        if let Some(keys) =
            unsafe { self.keys.as_mut() }.filter(|keys| keys.entries() > MAX_ENTRIES)
        {
            keys.clear();
            (self.loader, self.awaits_twin_for) = (None, None);
        }
    }
}

fn has_shadow(storage: &Storage, store: Store, prefix: &[Value], view: View) -> bool {
    let heap = storage.heap(store);
    match store {
        Store::Twin => {
            heap.find_map(view, prefix, |row| storage::is_created(row).then_some(())).is_some()
        }
        _ => heap.has(view, prefix),
    }
}

/// A dirty snapshot is also an output, which must describe main's row and not the shadow.
fn probe_dirty(storage: &Storage, prefix: &[Value], view: View) -> bool {
    let (dirty, mut writer) = (Dirty::new(), None);
    for _ in
        stores_with(Touches::ALL).filter(|&store| has_shadow(storage, store, prefix, dirty.view()))
    {
        writer = dirty.inserter();
        if writer.is_none() {
            return true;
        }
    }
    if let Some(writer) = writer {
        // SAFETY: the snapshot is live. The row is being updated or deleted: the caller waits for that.
        unsafe { (*view.raw()).xmax = writer };
    }
    false
}

impl Drop for Hider {
    fn drop(&mut self) {
        // SAFETY: the keys live as long as this scan's memory context, which can be far longer than the scan.
        if let Some(keys) = unsafe { self.keys.as_mut() } {
            keys.clear();
        }
    }
}
