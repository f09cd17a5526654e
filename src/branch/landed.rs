//! Recording what a merge really wrote, in the form of a branch: shadows for the old rows, twin rows for the new.

use super::log::transaction;
use super::record::Content;
use super::storage::{ABSENT, LANDED, NESTED, Storage, Store, Tag};
use crate::pg::backend;
use crate::pg::tuple::View;
use crate::pg::value::Value;

/// `is_direct` unless a trigger or a cascade made the write.
pub fn record(
    storage: &Storage,
    landed: Content,
    old: Option<&[Value]>,
    new: Option<&[Value]>,
    is_direct: bool,
) {
    let flags = if is_direct { 0 } else { NESTED };
    if let Some(old) = old {
        // By its values, as a deferrable key may be there twice.
        let is_same = |twin| storage.differences(&storage.unpack(twin), old).next().is_none();
        let earlier = storage
            .scan(Store::Twin, View::now())
            .find(&storage.prefix(landed, old), is_same)
            .map(|twin| twin.tid());
        if let Some(earlier) = earlier {
            backend::next_command();
            storage.heap(Store::Twin).delete(earlier);
        }
        shadow(storage, landed, old, flags | if earlier.is_some() { ABSENT } else { 0 });
    }
    if let Some(new) = new {
        if old.is_none_or(|old| storage.compare_keys(old, new).is_ne()) {
            shadow(storage, landed, &storage.only_key(new), flags | ABSENT);
        }
        storage.insert(Store::Twin, Tag::new(landed, LANDED), new);
    }
}

/// A key's shadow has a flag only while all that has been said of the key has it.
fn shadow(storage: &Storage, landed: Content, row: &[Value], flags: i32) {
    let mut shadows = storage.scan(Store::Shadows, View::now());
    let Some(known) =
        shadows.find(&storage.prefix(landed, row), |_| true).map(|known| storage.stored(known))
    else {
        storage.insert(
            Store::Shadows,
            Tag { seq: transaction::next_seq(), ..Tag::new(landed, flags) },
            row,
        );
        return;
    };
    let kind = known.tag.kind & flags;
    if kind != known.tag.kind {
        storage.insert(
            Store::Shadows,
            Tag { kind, ..known.tag },
            known.image().map_or(row, |image| image),
        );
        backend::next_command();
        storage.heap(Store::Shadows).delete(known.tid);
    }
}
