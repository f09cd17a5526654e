//! The four heaps that hold what all branches have done to one table.
//!
//! Each has the table's columns behind a [`Tag`], and one btree that starts with the branch's content number.
//! They are made on first use and follow the table's migrations. ramal never runs SQL on their rows: a query
//! would run the table owner's index functions with the rights of whoever planned it.
//!
//! A [`Row`] here has the table's own shape and one more value, a random number that serves as the key of a
//! table that has none.

mod convert;
mod create;
pub mod follow;
mod layout;
mod shadows;

pub use create::{is_maintaining, is_running_own_ddl, maintain};
pub use layout::{Layout, forget};
pub use shadows::ShadowId;

use super::record::Content;
use crate::pg::column::Column;
use crate::pg::heap::{self, Heap, Scan};
use crate::pg::relation::{Lock, Open, Rel};
use crate::pg::tuple::{OwnedSlot, Row, Slot, Tid, View};
use crate::pg::value::{ToSql, Value};
use crate::pg::{Oid, backend};
use std::cell::{Cell, OnceCell, RefCell};
use std::cmp::Ordering;
use std::rc::Rc;

#[derive(Clone, Copy)]
pub enum Store {
    /// The branch's row versions, by key. Kinds: [`ANCHOR`], [`LIVE`], [`LANDED`]. One whose tag names a transaction
    /// is also the log's entry for the write that made it, until another write replaces it.
    Twin,
    /// A row for each key written, but for created rows. It hides main's row, and keeps it as it was.
    /// Flags: [`ABSENT`], [`NESTED`].
    Shadows,
    /// Main's rows as they were first read, by key. A revert also expects a row to be [`ABSENT`], with
    /// [`NESTED`] where its cascade would reach a row that the merge did not.
    Reads,
    /// The other writes, by transaction and sequence number.
    Log,
}

impl Store {
    pub const ALL: [Self; 4] = [Self::Twin, Self::Shadows, Self::Reads, Self::Log];
}

/// A frozen row with only a key, which is locked, updated and deleted in place of main's row.
pub const ANCHOR: i32 = 0;
pub const LIVE: i32 = 1;
/// A row as a merge left it on main. No index but the key's has it.
pub const LANDED: i32 = 2;
/// Main had no row with this key.
pub const ABSENT: i32 = 1;
/// A trigger or a cascade was the first to write this key.
pub const NESTED: i32 = 2;

/// The columns that come before the table's own, in this order, with the row's number third.
#[derive(Clone, Copy, Default)]
pub struct Tag {
    pub content: i64,
    pub txn: i64,
    pub seq: i32,
    pub step: i32,
    pub kind: i32,
    /// A live row that was inserted under a key that neither main nor the branch had. Until a write replaces it, it
    /// is also that key's shadow. No index looks at this, so that such a write can be a heap-only update.
    pub is_created: bool,
}

const CONTENT: usize = 0;
const TXN: usize = 1;
const NUMBER: usize = 2;
const SEQ: usize = 3;
const STEP: usize = 4;
const KIND: usize = 5;
const CREATED: usize = 6;
pub const TAG_COLUMNS: usize = 7;
/// No column of a tag is ever NULL.
pub const TAG_BYTES: usize = 40;

impl Tag {
    pub fn new(content: Content, kind: i32) -> Self {
        Self { content: content.0, kind, ..Self::default() }
    }

    /// For a row of the twin.
    pub fn is_entry(self) -> bool {
        self.txn != 0
    }

    pub fn of(stored: Slot) -> Self {
        Self {
            content: stored.read(CONTENT),
            txn: stored.read(TXN),
            seq: stored.read(SEQ),
            step: stored.read(STEP),
            kind: stored.read(KIND),
            is_created: stored.read::<i32>(CREATED) != 0,
        }
    }
}

#[inline]
pub fn content_of(stored: Slot) -> Content {
    Content(i64::from_ne_bytes(stored.bytes_at(0)))
}

#[inline]
pub fn is_anchor(stored: Slot) -> bool {
    i32::from_ne_bytes(stored.bytes_at(TAG_BYTES - 8)) == ANCHOR
}

#[inline]
pub fn is_created(stored: Slot) -> bool {
    i32::from_ne_bytes(stored.bytes_at(TAG_BYTES - 4)) != 0
}

pub struct Storage {
    pub table: Open,
    pub layout: Rc<Layout>,
    heaps: [OnceCell<Heap>; 4],
    writes_twin: Cell<bool>,
    /// The twin, until its index is needed too.
    held: RefCell<Option<Open>>,
}

impl Storage {
    /// `None` if the table is gone, or no branch has needed storage for it.
    pub fn find(relation: Oid, lock: Lock) -> Option<Self> {
        let table = Open::new(relation, lock)?;
        let layout = create::existing(*table)?;
        Some(Self::new(table, layout))
    }

    /// For a table that the caller has locked.
    pub fn provide(relation: Oid) -> Self {
        let table = Open::pin(relation).expect("a locked table");
        let layout = create::provide(*table);
        Self::new(table, layout)
    }

    /// Like `provide`, and its key cannot change until the transaction ends, as its twin is locked.
    pub fn hold(relation: Oid, writes_twin: bool) -> Self {
        let mut storage = Self::provide(relation);
        let lock = if writes_twin { Lock::Write } else { Lock::Read };
        let twin = Open::new(storage.layout.heaps[Store::Twin as usize].0, lock);
        let is_altered = backend::has_transaction_id()
            && twin.as_ref().is_some_and(|twin| twin.is_locked_by_me(Lock::Maintain));
        storage.held.replace(twin);
        storage.writes_twin.set(writes_twin);
        // The lock may have waited for just such a change.
        storage.layout = create::ready(*storage.table).unwrap_or(storage.layout);
        // Its index may be new, and a rollback that undoes it can tell only from what is open.
        if is_altered {
            storage.heap(Store::Twin);
        }
        storage
    }

    fn new(table: Open, layout: Rc<Layout>) -> Self {
        Self {
            table,
            layout,
            heaps: Default::default(),
            writes_twin: Cell::new(false),
            held: RefCell::default(),
        }
    }

    /// The positions of the key of a table that the caller has locked, with or without storage.
    pub fn key_positions(relation: Oid) -> Option<Vec<usize>> {
        let table = Open::pin(relation)?;
        match layout::find(*table) {
            layout::Found::Ready(layout) => layout.key_index.map(|_| layout.key.clone()),
            _ => layout::Key::choose(*table, &[])
                .map(|key| key.columns.iter().map(|column| column.position).collect()),
        }
    }

    /// Whether any branch has needed storage for a table that the caller has locked.
    pub fn exists(relation: Oid) -> bool {
        layout::exists(relation)
    }

    /// Whoever writes the twin locks it for that first; until then, an index can be built on it.
    #[inline]
    pub fn heap(&self, store: Store) -> &Heap {
        self.heaps[store as usize].get().unwrap_or_else(|| self.open(store))
    }

    fn open(&self, store: Store) -> &Heap {
        let (table, index) = &self.layout.heaps[store as usize];
        let is_twin = matches!(store, Store::Twin);
        let lock = if is_twin && !self.writes_twin.get() { Lock::Read } else { Lock::Write };
        let held = self.held.borrow_mut().take_if(|_| is_twin);
        let heap = Heap::of(held.or_else(|| Open::new(*table, lock)), index);
        self.heaps[store as usize].get_or_init(|| heap)
    }

    /// The heaps and indexes that it holds open.
    pub fn opened(&self) -> impl Iterator<Item = Rel> {
        let heaps = self.heaps.iter().filter_map(OnceCell::get);
        heaps
            .flat_map(|heap| [*heap.table, *heap.index])
            .chain(self.held.borrow().as_deref().copied())
    }

    pub fn twin_for_writing(&self) -> &Heap {
        if !self.writes_twin.get() {
            self.heap(Store::Twin).table.lock(Lock::Write);
            self.writes_twin.set(true);
        }
        self.heap(Store::Twin)
    }

    pub fn columns(&self) -> &[Column] {
        &self.layout.columns
    }

    pub fn has_key(&self) -> bool {
        self.layout.key_index.is_some()
    }

    /// A row of the table, with the number that it has in a table without a key.
    pub fn row_of(&self, slot: Slot, number: i64) -> Row {
        let mut row = slot.row();
        row.push(number.to_sql());
        row
    }

    pub fn number(&self, row: &[Value]) -> i64 {
        row[self.layout.width].map_or(0, |number| number.value() as i64)
    }

    pub fn pack(&self, store: Store, tag: Tag, row: &[Value]) -> Row {
        let mut stored = vec![None; self.heap(store).table.width()];
        let number = self.number(row);
        let tagged = [
            tag.content.to_sql(),
            tag.txn.to_sql(),
            number.to_sql(),
            tag.seq.to_sql(),
            tag.step.to_sql(),
            tag.kind.to_sql(),
            i32::from(tag.is_created).to_sql(),
        ];
        stored[..TAG_COLUMNS].copy_from_slice(&tagged);
        self.layout.places.iter().for_each(|&(position, place)| stored[place] = row[position]);
        stored
    }

    pub fn unpack(&self, stored: Slot) -> Row {
        let mut row = vec![None; self.layout.width + 1];
        // Backwards, so that the tuple is taken apart in one go.
        self.layout
            .places
            .iter()
            .rev()
            .for_each(|&(position, place)| row[position] = stored.get(place));
        row[self.layout.width] = stored.get(NUMBER);
        row
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.layout.key.iter().filter_map(|&position| {
            self.columns().iter().find(|column| column.position == position)
        })
    }

    pub fn column_named(&self, name: &str) -> Option<&Column> {
        self.columns().iter().find(|column| column.name == name)
    }

    /// A row of another partition of the same table, in this one's shape.
    pub fn reshaped(&self, from: &Self, row: &[Value]) -> Row {
        let mut reshaped = vec![None; self.layout.width + 1];
        for column in self.columns() {
            reshaped[column.position] =
                from.column_named(&column.name).and_then(|other| row[other.position]);
        }
        reshaped
    }

    pub fn only_key(&self, row: &[Value]) -> Row {
        let mut key = vec![None; row.len()];
        self.layout.key.iter().for_each(|&position| key[position] = row[position]);
        key
    }

    pub fn key<'a>(&'a self, row: &'a [Value]) -> impl Iterator<Item = Value> + 'a {
        self.layout.key.iter().map(|&position| row[position])
    }

    pub fn hash_key(&self, row: &[Value]) -> u32 {
        let hashes =
            self.key_columns().filter_map(|column| Some(column.hash(row[column.position]?)));
        hashes.fold(0, |all, one| all.rotate_left(7) ^ one)
    }

    /// What finds a row's key in the index of any store but the log.
    pub fn prefix(&self, content: Content, row: &[Value]) -> Row {
        std::iter::once(content.to_sql()).chain(self.key(row)).collect()
    }

    pub fn compare_keys(&self, a: &[Value], b: &[Value]) -> Ordering {
        heap::compare_keys(*self.heap(Store::Twin).index, 1, self.key(a).zip(self.key(b)))
    }

    pub fn insert(&self, store: Store, tag: Tag, row: &[Value]) -> Tid {
        self.heap(store).insert(&self.pack(store, tag, row))
    }

    pub fn scan(&self, store: Store, view: View) -> Scan {
        self.heap(store).scan(view)
    }

    /// All that a branch has in a store, in the order of the index.
    pub fn all(&self, store: Store, view: View, content: Content) -> Scan {
        self.heap(store).matching(view, &[content.to_sql()])
    }

    pub fn slot(&self, store: Store) -> OwnedSlot {
        OwnedSlot::new(*self.heap(store).table)
    }

    pub fn fetch(&self, store: Store, tid: Tid, slot: &OwnedSlot) -> Slot {
        heap::fetch(*self.heap(store).table, tid, slot).expect("a row that a snapshot protects")
    }

    pub fn stored(&self, slot: Slot) -> Stored {
        Stored { row: self.unpack(slot), tag: Tag::of(slot), tid: slot.tid() }
    }

    /// The columns in which two rows differ. A generated column only follows the others.
    pub fn differences<'a>(
        &'a self,
        a: &'a [Value],
        b: &'a [Value],
    ) -> impl Iterator<Item = &'a Column> {
        self.columns().iter().filter(|column| {
            !column.generated && !column.same_value(a[column.position], b[column.position])
        })
    }
}

/// A row of a store. Its values live until the scan that found it moves on.
pub struct Stored {
    pub row: Row,
    pub tag: Tag,
    pub tid: Tid,
}

impl Stored {
    /// For a shadow or a read: main's row at first touch.
    pub fn image(&self) -> Option<&Row> {
        (!self.tag.is_created && self.tag.kind & ABSENT == 0).then_some(&self.row)
    }
}
