//! A set of a table's keys in memory.

use crate::branch::storage::Storage;
use crate::pg::column::Column;
use crate::pg::memory::Scratch;
use crate::pg::tuple::Slot;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::Cell;
use std::hash::{BuildHasher, Hasher, RandomState};

pub struct Keys {
    columns: Vec<Column>,
    form: Form,
    /// A bit for each code, in words of 64: serial keys then stay in the processor's cache.
    narrow: FxHashMap<u64, u64>,
    /// The word of `narrow` that was looked up last, with its place.
    last_word: Cell<Option<(u64, u64)>>,
    wide: FxHashSet<u128>,
    pub count: usize,
}

enum Form {
    /// One column, passed by value.
    Itself,
    /// Two keyed hashes of its bytes, whose 128 bits stand for the key.
    Digest([RandomState; 2]),
    /// The types' own hashes, which can only rule a key out.
    Hash,
}

impl Keys {
    /// Every key is added before any is looked up.
    pub fn new(storage: &Storage) -> Self {
        let columns: Vec<Column> = storage.key_columns().cloned().collect();
        let form = match &columns[..] {
            _ if !columns.iter().all(Column::equals_by_bytes) => Form::Hash,
            [only] if only.is_by_value() => Form::Itself,
            _ => Form::Digest([RandomState::new(), RandomState::new()]),
        };
        let (narrow, last_word, wide, count) = Default::default();
        Self { columns, form, narrow, last_word, wide, count }
    }

    /// Otherwise, it can seem to contain a key that it does not.
    #[inline]
    pub fn is_exact(&self) -> bool {
        !matches!(self.form, Form::Hash)
    }

    /// Of 16 bytes each.
    pub fn entries(&self) -> usize {
        self.narrow.len() + self.wide.len()
    }

    pub fn clear(&mut self) {
        (self.narrow, self.wide, self.count) = Default::default();
    }

    #[inline]
    pub fn contains(&self, row: Slot, positions: &[usize]) -> bool {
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

    pub fn add(&mut self, row: Slot, positions: &[usize]) {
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
