//! The columns that every stored row has in front of the table's own.

use crate::branch::record::Content;
use crate::pg::tuple::Slot;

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

pub(super) const CONTENT: usize = 0;
const TXN: usize = 1;
pub(super) const NUMBER: usize = 2;
const SEQ: usize = 3;
const STEP: usize = 4;
pub(super) const KIND: usize = 5;
pub(super) const CREATED: usize = 6;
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

/// The start of a stored row's bytes.
#[derive(Clone, Copy)]
pub struct TagBytes<'a>(&'a [u8; TAG_BYTES]);

impl<'a> TagBytes<'a> {
    #[inline]
    pub fn of(row: &'a [u8]) -> Self {
        Self(row.first_chunk().expect("a row with a tag"))
    }

    #[inline]
    pub fn content(self) -> Content {
        Content(i64::from_ne_bytes(self.field(0)))
    }

    #[inline]
    pub fn is_created(self) -> bool {
        i32::from_ne_bytes(self.field(TAG_BYTES - 4)) != 0
    }

    #[inline]
    fn field<const SIZE: usize>(self, offset: usize) -> [u8; SIZE] {
        std::array::from_fn(|at| self.0[offset + at])
    }
}

#[inline]
pub fn content_of(stored: Slot) -> Content {
    TagBytes::of(stored.bytes()).content()
}

#[inline]
pub fn is_anchor(stored: Slot) -> bool {
    i32::from_ne_bytes(TagBytes::of(stored.bytes()).field(TAG_BYTES - 8)) == ANCHOR
}

#[inline]
pub fn is_created(stored: Slot) -> bool {
    TagBytes::of(stored.bytes()).is_created()
}
