//! Folding a run of changes into one net change for each row.

use super::Row;
use indexmap::{IndexMap, IndexSet};
use std::collections::BTreeMap;

/// What one request carries. Larger ones are no faster, and hold more memory on both sides.
const MAX_ROWS: usize = 8_000;
const MAX_BYTES: usize = 4 << 20;

pub(super) fn is_full(rows: usize, bytes: usize) -> bool {
    rows >= MAX_ROWS || bytes >= MAX_BYTES
}

pub enum Change {
    Insert(Row),
    /// `old` has the row's identity if that may have changed.
    Update {
        old: Option<Row>,
        new: Row,
    },
    Delete(Row),
    Truncate,
}

impl Change {
    fn bytes(&self) -> usize {
        match self {
            Self::Insert(row) | Self::Delete(row) | Self::Update { new: row, .. } => row.bytes(),
            Self::Truncate => 0,
        }
    }
}

/// The cells that identify a row.
pub(super) type Key = Box<[u8]>;

/// Where the graph has a row before the batch.
#[derive(Debug, PartialEq)]
pub(super) enum Origin {
    Nowhere,
    InPlace,
    At(Key),
}

/// To be applied in this order: truncate, remove, move, write.
#[derive(Default)]
pub(super) struct Net {
    pub truncated: bool,
    pub gone: IndexSet<Key>,
    pub rows: IndexMap<Key, (Origin, Row)>,
}

#[derive(Default)]
pub struct Batch {
    /// By position in the model.
    pub(super) tables: BTreeMap<usize, Net>,
    /// Changes that may still be taken back, with their table and the length of its identity.
    open: Vec<(usize, usize, Change)>,
    open_bytes: usize,
    changes: usize,
    bytes: usize,
}

impl Batch {
    pub fn add(&mut self, table: usize, identity: usize, change: Change) {
        self.open_bytes += change.bytes();
        self.open.push((table, identity, change));
    }

    /// Makes the changes added so far part of the batch, and returns their number.
    pub fn keep(&mut self) -> usize {
        let kept = self.open.len();
        self.changes += kept;
        self.bytes += std::mem::take(&mut self.open_bytes);
        for (table, identity, change) in self.open.drain(..) {
            self.tables.entry(table).or_default().fold(identity, change);
        }
        kept
    }

    /// Removes and returns what was kept.
    pub fn take(&mut self) -> Self {
        (self.changes, self.bytes) = (0, 0);
        Self { tables: std::mem::take(&mut self.tables), ..Self::default() }
    }

    pub fn is_full(&self) -> bool {
        is_full(self.changes, self.bytes)
    }

    /// Whether the changes not yet kept would fill a batch by themselves.
    pub fn is_overflowing(&self) -> bool {
        is_full(self.open.len(), self.open_bytes)
    }

    pub fn only_table(&self) -> Option<usize> {
        self.tables.keys().next().copied().filter(|_| self.tables.len() == 1)
    }
}

impl Net {
    fn fold(&mut self, identity: usize, change: Change) {
        match change {
            Change::Truncate => *self = Self { truncated: true, ..Self::default() },
            Change::Insert(row) => {
                let key = row.prefix(identity);
                let origin =
                    if self.gone.swap_remove(key) { Origin::InPlace } else { Origin::Nowhere };
                self.rows.insert(key.into(), (origin, row));
            }
            Change::Delete(row) => {
                let key = row.prefix(identity);
                match self.rows.swap_remove(key).map_or(Origin::InPlace, |(origin, _)| origin) {
                    Origin::Nowhere => {}
                    Origin::InPlace => _ = self.gone.insert(key.into()),
                    Origin::At(first) => _ = self.gone.insert(first),
                }
            }
            Change::Update { old, new } => {
                let key: Key = new.prefix(identity).into();
                let from = old.as_ref().map_or(&*key, |old| old.prefix(identity));
                let (origin, row) = match self.rows.swap_remove(from) {
                    Some((origin, earlier)) => (origin, new.over(&earlier)),
                    None => (Origin::InPlace, new),
                };
                let origin = match origin {
                    Origin::InPlace if from != &*key => Origin::At(from.into()),
                    Origin::At(first) if first == key => Origin::InPlace,
                    origin => origin,
                };
                self.rows.insert(key, (origin, row));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(key: u8, value: &str) -> Row {
        let mut row = Row::default();
        row.push(|text| text.push(key));
        row.push(|text| text.extend_from_slice(value.as_bytes()));
        row
    }

    /// Applies a net change as the planner's statements do, and fails where they would.
    fn apply(graph: &mut BTreeMap<Key, Row>, net: Net) {
        graph.retain(|_, _| !net.truncated);
        net.gone.iter().for_each(|key| assert!(graph.remove(key).is_some()));
        let moved: Vec<_> = (net.rows.iter())
            .filter_map(
                |(key, (origin, _))| {
                    if let Origin::At(from) = origin { Some((key, from)) } else { None }
                },
            )
            .map(|(key, from)| (key.clone(), graph.remove(from).unwrap()))
            .collect();
        moved.into_iter().for_each(|(key, row)| assert!(graph.insert(key, row).is_none()));
        for (key, (origin, row)) in net.rows {
            let earlier = graph.remove(&key);
            assert_eq!(earlier.is_none(), origin == Origin::Nowhere);
            graph.insert(key, row.over(&earlier.unwrap_or_default()));
        }
    }

    #[test]
    fn the_net_change_has_the_effect_of_the_changes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut table, mut graph) = (BTreeMap::<u8, String>::new(), BTreeMap::new());
        for _ in 0..5_000 {
            let mut net = Net::default();
            for _ in 0..rng.usize(1..12) {
                let (key, other, value) =
                    (rng.u8(b'a'..b'f'), rng.u8(b'a'..b'f'), rng.u32(..).to_string());
                let change = match table.remove(&key) {
                    _ if rng.u8(..60) == 0 => (table.clear(), Change::Truncate).1,
                    None => (table.insert(key, value.clone()), Change::Insert(row(key, &value))).1,
                    Some(_) if rng.u8(..3) == 0 => Change::Delete(row(key, "")),
                    Some(held) => {
                        let (to, toasted) =
                            (if table.contains_key(&other) { key } else { other }, rng.bool());
                        table.insert(to, if toasted { held } else { value.clone() });
                        let new = row(to, if toasted { "" } else { &value });
                        Change::Update { old: (to != key || rng.bool()).then(|| row(key, "")), new }
                    }
                };
                net.fold(1, change);
            }
            apply(&mut graph, net);
            assert!(graph.values().cloned().eq(table.iter().map(|(key, value)| row(*key, value))));
        }
    }
}
