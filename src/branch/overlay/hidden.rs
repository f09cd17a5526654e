//! Whether a row of main's is hidden by a shadow.
//!
//! A scan begins by probing the shadows' index for each row. Each probe also pays for reading a few shadows into
//! memory; once all are there, the probes stop. So neither a long scan nor a large branch costs more than it must.

use super::contents::Contents;
use super::table::Table;
use crate::branch::storage::{Storage, Store};
use crate::pg::column::Column;
use crate::pg::memory::{self, Scratch};
use crate::pg::tuple::{Row, Slot, View};
use crate::pg::value::ToSql;
use pgrx::pg_sys::{self, SnapshotType};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{Cell, OnceCell};
use std::hash::{BuildHasher, Hasher, RandomState};

#[derive(Clone, Copy)]
pub struct Pace {
    probes_before_loading: u32,
    shadows_per_probe: usize,
}

impl Pace {
    pub const ONE_ROW: Self = Self { probes_before_loading: u32::MAX, shadows_per_probe: 0 };
    pub const INDEX_SCAN: Self = Self { probes_before_loading: 4, shadows_per_probe: 8 };
    pub const TABLE_SCAN: Self = Self { probes_before_loading: 1, shadows_per_probe: 256 };
}

/// Of 16 bytes each. Past that, the probes go on.
const MAX_ENTRIES: usize = 3 << 20;

/// Lives in a memory context, and owns no Rust memory but through it.
pub struct Hider {
    table: &'static Table,
    context: pg_sys::MemoryContext,
    probes: u32,
    pace: Pace,
    loader: Option<Contents>,
    keys: *mut Keys,
}

struct Keys {
    view: View,
    columns: Vec<Column>,
    form: Form,
    /// A bit for each code, in words of 64: serial keys then stay in the processor's cache.
    narrow: FxHashMap<u64, u64>,
    /// The word of `narrow` that was looked up last, with its place.
    last_word: Cell<Option<(u64, u64)>>,
    wide: FxHashSet<u128>,
    count: usize,
    complete: bool,
    enough_for_whole: OnceCell<Option<usize>>,
}

enum Form {
    /// One column, passed by value.
    Itself,
    /// Two keyed hashes of its bytes, whose 128 bits stand for the key.
    Digest([RandomState; 2]),
    /// The types' own hashes, which can only rule a key out.
    Hash,
}

impl Hider {
    pub fn new(table: &'static Table, pace: Pace) -> Self {
        // SAFETY: reads the backend's state.
        let context = unsafe { pg_sys::CurrentMemoryContext };
        Self { table, context, probes: 0, pace, loader: None, keys: std::ptr::null_mut() }
    }

    #[inline]
    pub fn hides(&mut self, storage: &Storage, row: Slot, view: View) -> bool {
        // SAFETY: the keys live as long as this scan's memory context.
        if let Some(keys) =
            unsafe { self.keys.as_ref() }.filter(|keys| keys.complete && keys.view == view)
        {
            match keys.contains(row, &storage.layout.key) {
                false => return false,
                true if !matches!(keys.form, Form::Hash) => return true,
                true => {}
            }
        }
        storage.has_key() && self.probe(storage, row, view)
    }

    /// How many shadows it has come to know of.
    pub fn known(&self) -> usize {
        // SAFETY: the keys live as long as this scan's memory context.
        unsafe { self.keys.as_ref() }.map_or(0, |keys| keys.count)
    }

    fn probe(&mut self, storage: &Storage, row: Slot, view: View) -> bool {
        // SAFETY: the snapshot is live.
        let snapshot = unsafe { &mut *view.raw() };
        let kind = snapshot.snapshot_type;
        if kind == SnapshotType::SNAPSHOT_ANY {
            return false;
        }
        // A dirty snapshot is also an output, which must describe main's row and not the shadow.
        let mut dirty = pg_sys::SnapshotData {
            snapshot_type: SnapshotType::SNAPSHOT_DIRTY,
            ..Default::default()
        };
        let dirty = &raw mut dirty;
        // SAFETY: `dirty` outlives the probe.
        let through = if kind == SnapshotType::SNAPSHOT_DIRTY {
            unsafe { View::from_raw(dirty) }
        } else {
            view
        };
        let key = storage.layout.key.iter().map(|&position| row.get(position));
        let prefix = std::iter::once(self.table.content.to_sql()).chain(key);
        let found = storage.heap(Store::Shadows).has(through, &prefix.collect::<Row>());
        // SAFETY: `dirty` is still in scope.
        let writer = unsafe { (*dirty).xmin };
        if found && writer != pg_sys::InvalidTransactionId {
            // The row is being updated or deleted: the caller waits for that.
            snapshot.xmax = writer;
            return false;
        }
        self.probes = self.probes.saturating_add(1);
        if kind == SnapshotType::SNAPSHOT_MVCC && self.probes >= self.pace.probes_before_loading {
            memory::within(self.context, || self.load_some(storage, view));
        }
        found
    }

    fn load_some(&mut self, storage: &Storage, view: View) {
        if self.keys.is_null() {
            self.keys = memory::owned(Keys::new(storage, view));
            self.loader =
                Some(Contents::new(storage, Store::Shadows, view, self.table.content, false));
        }
        let Some(loader) = &mut self.loader else { return };
        // SAFETY: the keys were just checked for.
        let keys = unsafe { &mut *self.keys };
        for _ in 0..self.pace.shadows_per_probe {
            // SAFETY: the frames above belong to a scan's wrapper, and hold nothing to drop.
            let Some(shadow) =
                (unsafe { loader.step(pg_sys::ScanDirection::ForwardScanDirection) })
            else {
                keys.complete = true;
                break;
            };
            keys.add(shadow, &storage.layout.stored_key);
        }
        let is_too_large = keys.narrow.len() + keys.wide.len() > MAX_ENTRIES;
        if is_too_large && !keys.complete {
            keys.clear();
        }
        if is_too_large || keys.complete {
            self.loader = None;
        } else if matches!(loader, Contents::ByIndex(_)) && keys.are_enough_for_whole(storage) {
            self.loader =
                Some(Contents::new(storage, Store::Shadows, keys.view, self.table.content, true));
        }
    }
}

impl Drop for Hider {
    fn drop(&mut self) {
        // SAFETY: the keys live as long as this scan's memory context, which can be far longer than the scan.
        if let Some(keys) = unsafe { self.keys.as_mut() } {
            keys.clear();
        }
    }
}

impl Keys {
    fn new(storage: &Storage, view: View) -> Self {
        let columns: Vec<Column> = storage.key_columns().cloned().collect();
        let form = match &columns[..] {
            _ if !columns.iter().all(Column::equals_by_bytes) => Form::Hash,
            [only] if only.is_by_value() => Form::Itself,
            _ => Form::Digest([RandomState::new(), RandomState::new()]),
        };
        Self {
            view,
            columns,
            form,
            narrow: FxHashMap::default(),
            last_word: Cell::new(None),
            wide: FxHashSet::default(),
            count: 0,
            complete: false,
            enough_for_whole: OnceCell::new(),
        }
    }

    fn are_enough_for_whole(&self, storage: &Storage) -> bool {
        let enough = || Contents::enough_for_whole(storage, Store::Shadows);
        self.count >= Contents::FEWEST_FOR_WHOLE
            && self.enough_for_whole.get_or_init(enough).is_some_and(|enough| self.count >= enough)
    }

    fn clear(&mut self) {
        (self.narrow, self.wide, self.count, self.complete) = Default::default();
    }

    /// Once they are complete.
    #[inline]
    fn contains(&self, row: Slot, positions: &[usize]) -> bool {
        if self.count == 0 {
            return false;
        }
        let code = self.code(row, positions);
        if let Form::Digest(_) = self.form {
            return self.wide.contains(&code);
        }
        let place = code as u64 / 64;
        let last = self.last_word.get().filter(|&(last, _)| last == place);
        let (_, word) =
            last.unwrap_or_else(|| (place, self.narrow.get(&place).copied().unwrap_or(0)));
        self.last_word.set(Some((place, word)));
        word >> (code % 64) & 1 != 0
    }

    fn add(&mut self, row: Slot, positions: &[usize]) {
        let code = self.code(row, positions);
        if let Form::Digest(_) = self.form {
            self.wide.insert(code);
        } else {
            *self.narrow.entry(code as u64 / 64).or_default() |= 1 << (code % 64);
        }
        self.count += 1;
    }

    #[inline(always)]
    fn code(&self, row: Slot, positions: &[usize]) -> u128 {
        match self.form {
            Form::Itself => row.get(positions[0]).map_or(0, |datum| datum.value() as u128),
            _ => self.hash(row, positions),
        }
    }

    fn hash(&self, row: Slot, positions: &[usize]) -> u128 {
        let values = || {
            self.columns
                .iter()
                .zip(positions)
                .filter_map(|(column, &position)| Some((column, row.get(position)?)))
        };
        let Form::Digest(states) = &self.form else {
            let mix = |hash: u64, (column, datum): (&Column, _)| {
                hash.rotate_left(21) ^ u64::from(column.hash(datum))
            };
            return Scratch::new().keep(|| values().fold(0, mix).into());
        };
        let digest = || {
            states.iter().fold(0, |digest, state| {
                let mut hasher = state.build_hasher();
                for (column, datum) in values() {
                    std::hash::Hash::hash(column.bytes(&datum), &mut hasher);
                }
                digest << 64 | u128::from(hasher.finish())
            })
        };
        // Unpacking a compressed key allocates.
        match values().any(|(column, datum)| column.is_packed(datum)) {
            true => Scratch::new().keep(digest),
            false => digest(),
        }
    }
}
