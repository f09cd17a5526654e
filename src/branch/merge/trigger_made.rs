//! Keeps an entry from hitting the wrong row, where a trigger made its row in the branch.
//!
//! The trigger runs again in the replay, and may draw other keys, even those that it drew for other rows before.
//! Such a row is trusted only if the replay has made every key that the table's triggers had made until then.

use crate::branch::log::{self, Entry, Log, Op};
use crate::branch::record::Content;
use crate::branch::storage::{ABSENT, NESTED, Storage, Store};
use crate::pg::Oid;
use crate::pg::tuple::{Tid, View};
use rustc_hash::FxHashMap;

type Position = (u32, i32);

pub struct TriggerMade<'a> {
    log: &'a Log,
    /// Where the replay's own writes are recorded.
    replayed: Option<Content>,
    ranks: FxHashMap<i64, u32>,
    /// For each table that triggers inserted into: once needed, the shadows not yet looked for, latest first.
    unconfirmed: FxHashMap<Oid, Option<Vec<(Position, Tid)>>>,
}

impl<'a> TriggerMade<'a> {
    pub fn new(log: &'a Log, replayed: Option<Content>) -> Self {
        let shapes = replayed.map_or(Vec::new(), |_| log::shapes(log.content));
        let tables = shapes
            .iter()
            .filter(|shape| shape.nested && shape.op == Op::Insert)
            .flat_map(|shape| &shape.relations);
        let unconfirmed: FxHashMap<_, _> = tables.map(|&table| (table, None)).collect();
        Self {
            log,
            replayed,
            ranks: if unconfirmed.is_empty() { FxHashMap::default() } else { log.ranks() },
            unconfirmed,
        }
    }

    /// For an update or a delete of this transaction.
    pub fn is_trusted(&mut self, txn: i64, entry: &Entry) -> bool {
        let (storage, log): (&Storage, _) = (&entry.storage, self.log);
        let Some(unconfirmed) = self.unconfirmed.get_mut(&storage.table.oid()) else { return true };
        let mut shadows = storage.scan(Store::Shadows, log.view);
        if shadows
            .find(&storage.prefix(log.content, entry.old()), |shadow| {
                storage.stored(shadow).tag.kind == ABSENT | NESTED
            })
            .is_none()
        {
            return true;
        }
        let position = |txn, seq| (self.ranks.get(&txn).copied().unwrap_or(0), seq);
        let unconfirmed = unconfirmed.get_or_insert_with(|| {
            let mut all = storage.all(Store::Shadows, log.view, log.content);
            let made = std::iter::from_fn(|| all.forward().map(|shadow| storage.stored(shadow)))
                .filter(|shadow| shadow.tag.kind == ABSENT | NESTED);
            let mut made: Vec<_> =
                made.map(|shadow| (position(shadow.tag.txn, shadow.tag.seq), shadow.tid)).collect();
            made.sort_unstable_by(|a, b| b.cmp(a));
            made
        });
        let slot = storage.slot(Store::Shadows);
        let now = position(txn, entry.seq);
        std::iter::from_fn(|| unconfirmed.pop_if(|(made, _)| *made < now)).all(|(_, shadow)| {
            let key = storage.unpack(storage.fetch(Store::Shadows, shadow, &slot));
            let again = self.replayed.and_then(|to| storage.shadow_of(to, View::now(), &key));
            again.is_some_and(|(_, was_on_main)| !was_on_main)
        })
    }
}
