//! Finding rows by key, on the current side.

use crate::branch::overlay;
use crate::branch::storage::Storage;
use crate::pg::Oid;
use crate::pg::heap::KeyScan;
use crate::pg::memory::Scratch;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::{Row, Slot, Tid, View};
use crate::pg::value::Value;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::{LazyCell, RefCell};
use std::rc::Rc;

/// Where rows that this transaction had already written were last found, by table and the hash of their key.
/// The index would lead through all their versions, so a counter's replay would take quadratic time.
#[derive(Clone, Default)]
pub struct Rewritten(Rc<RefCell<FxHashMap<(Oid, u32), Tid>>>);

const MAX_REWRITTEN: usize = 200_000;

impl Rewritten {
    fn find(
        &self,
        storage: &Storage,
        scan: &mut KeyScan,
        row: &[Value],
        key: &[Value],
    ) -> Option<Slot> {
        let place = LazyCell::new(|| (storage.table.oid(), storage.hash_key(row)));
        let mut known = self.0.borrow_mut();
        let earlier = (!known.is_empty()).then(|| known.get(&*place)).flatten();
        let found =
            earlier.and_then(|&tid| scan.find_after(tid, key)).or_else(|| scan.find(key))?;
        if found.is_written_by_me() {
            if known.len() >= MAX_REWRITTEN {
                known.clear();
            }
            known.insert(*place, found.tid());
        }
        Some(found)
    }
}

pub struct Finder {
    scans: FxHashMap<Oid, (KeyScan, Open)>,
    view: View,
    /// Rows that were found among several with one key. The statement has written them, and goes on to the others.
    taken: FxHashSet<Tid>,
    rewritten: Rewritten,
    memory: Scratch,
}

impl Finder {
    pub fn new(view: View) -> Self {
        Self::knowing(view, Rewritten::default())
    }

    pub fn knowing(view: View, rewritten: Rewritten) -> Self {
        Self {
            rewritten,
            scans: FxHashMap::default(),
            view,
            taken: FxHashSet::default(),
            memory: Scratch::new(),
        }
    }

    /// The row with the key of `row`. Its values live until the next call.
    pub fn find(&mut self, storage: &Storage, row: &[Value]) -> Option<(Tid, Row)> {
        let key_index = storage.layout.key_index?;
        let (scan, _) = self.scans.entry(storage.table.oid()).or_insert_with(|| {
            overlay::expose(storage.table.oid());
            let index = Open::new(key_index, Lock::Read).expect("the index of a locked table");
            (self.memory.keep(|| KeyScan::new(*storage.table, *index, self.view)), index)
        });
        let key: Row = storage.key(row).collect();
        // While a deferrable key is there twice, only their values tell the rows apart.
        let found = match storage.layout.key_is_deferrable && scan.all(&key).count() > 1 {
            true => scan.all(&key).find(|&found| {
                storage.differences(&storage.row_of(found, 0), row).next().is_none()
                    && self.taken.insert(found.tid())
            }),
            false => self.rewritten.find(storage, scan, row, &key),
        };
        found.map(|found| (found.tid(), storage.row_of(found, 0)))
    }
}
