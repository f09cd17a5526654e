//! How a table's columns, key and indexes correspond to those of its storage.

use super::{NUMBER, Store, TAG_COLUMNS};
use crate::branch::schema::{self, Cache};
use crate::pg::column::Column;
use crate::pg::relation::{Open, Rel};
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{Oid, catalog};
use pgrx::pg_sys::{BRIN_AM_OID, BTREE_AM_OID};
use std::rc::Rc;

pub struct Layout {
    pub columns: Vec<Column>,
    /// The table's, dropped columns included; also the position of a row's number.
    pub width: usize,
    /// Each column's position in the table and in the stores.
    pub places: Vec<(usize, usize)>,
    /// The stores have exactly the table's columns, in its order.
    pub mirrors_table: bool,
    /// Positions in a row.
    pub key: Vec<usize>,
    /// The same columns' positions in the stores.
    pub stored_key: Vec<usize>,
    /// The table's unique index on the key.
    pub key_index: Option<Oid>,
    pub key_is_deferrable: bool,
    /// Columns that a foreign key could reference.
    pub referenceable: Vec<usize>,
    /// The table of each store, and the name of its index.
    pub heaps: [(Oid, String); 4],
    pub reads_index: Oid,
    /// The index on the twin that stands in for each of the table's.
    pub twin_indexes: Rc<[(Oid, String)]>,
    pub unmatched_indexes: Vec<Oid>,
}

#[derive(Clone)]
pub enum Found {
    Nothing,
    /// The table has changed in a way that the storage has yet to follow.
    Outdated,
    Ready(Rc<Layout>),
}

/// A table's row in `ramal.storage`.
pub struct Entry {
    pub prefix: String,
    pub key: Vec<String>,
}

impl Entry {
    pub fn of(relation: Oid) -> Option<Self> {
        let entries = schema::find()?.storage.read();
        let mut scan = entries.matching(View::now(), &[relation.to_sql()]);
        scan.forward().map(|row| Self { prefix: row.read(1), key: row.read(2) })
    }

    pub fn name(&self, store: Store) -> String {
        format!("{}_{}", self.prefix, ["twin", "shadows", "reads", "log"][store as usize])
    }

    pub fn index_name(&self, store: Store) -> String {
        format!("{}_key", self.name(store))
    }

    pub fn table(&self, store: Store) -> Option<Oid> {
        catalog::relation_named(schema::get().store, &self.name(store))
    }

    pub fn index(&self, store: Store) -> Option<Oid> {
        catalog::relation_named(schema::get().store, &self.index_name(store))
    }

    pub fn tables(&self) -> Option<Vec<Oid>> {
        Store::ALL.into_iter().map(|store| self.table(store)).collect()
    }
}

/// A unique btree on plain NOT NULL columns.
pub struct Key {
    pub index: Oid,
    pub columns: Vec<Column>,
    deferrable: bool,
    plainly_ordered: bool,
}

impl Key {
    /// Keeps to the key that the storage has for as long as the table does, so that no branch is disturbed.
    pub fn choose(table: Rel, stored: &[String]) -> Option<Self> {
        let columns = table.columns();
        let candidates = table.indexes().into_iter().filter_map(|index| {
            let definition = index.definition();
            if !definition.indisunique
                || !definition.indisvalid
                || index.access_method() != BTREE_AM_OID
                || index.is_partial()
            {
                return None;
            }
            let column_at = |(place, position): (usize, Option<usize>)| {
                let column = columns.iter().find(|column| Some(column.position) == position)?;
                (column.not_null && index.compares_like(place, column)).then(|| column.clone())
            };
            let columns = index
                .key_positions()
                .into_iter()
                .enumerate()
                .map(column_at)
                .collect::<Option<_>>()?;
            let key = Self {
                index: index.oid(),
                columns,
                deferrable: !definition.indimmediate,
                plainly_ordered: index.is_plainly_ordered(),
            };
            Some(((key.names() != stored, !definition.indisprimary, key.deferrable), key))
        });
        candidates.min_by_key(|(rank, _)| *rank).map(|(_, key)| key)
    }

    pub fn names(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }
}

static LAYOUTS: Cache<Oid, Found> = Cache::new();

pub fn forget(relation: Option<Oid>) {
    match relation {
        Some(relation) if !schema::concerns(Some(relation), |schema| schema.storage.oid) => {
            LAYOUTS.remove(&relation)
        }
        _ => LAYOUTS.clear(),
    }
}

pub fn find(table: Rel) -> Found {
    LAYOUTS.get(table.oid(), |&relation| {
        Entry::of(relation).map_or(Found::Nothing, |entry| {
            load(table, &entry).map_or(Found::Outdated, |layout| Found::Ready(Rc::new(layout)))
        })
    })
}

pub fn exists(relation: Oid) -> bool {
    let found = LAYOUTS.peek(&relation).or_else(|| Open::pin(relation).map(|table| find(*table)));
    !matches!(found, None | Some(Found::Nothing))
}

impl Layout {
    pub fn has_shape_of(&self, other: &Self) -> bool {
        let shape = |column: &Column| (column.position, column.base_type);
        self.width == other.width
            && self.columns.iter().map(shape).eq(other.columns.iter().map(shape))
    }

    /// The newest links, which can differ from those of a layout that has been in use for a while.
    pub fn current_twin_indexes(&self, table: Rel) -> Rc<[(Oid, String)]> {
        let twin_key_index = &self.heaps[0].1;
        match find(table) {
            Found::Ready(current) if current.key == self.key => current.twin_indexes.clone(),
            _ => {
                load_links(
                    table,
                    twin_key_index,
                    self.twin_indexes
                        .iter()
                        .find(|(_, twin)| twin == twin_key_index)
                        .map(|&(index, _)| index),
                )
                .0
            }
        }
    }
}

pub fn load(table: Rel, entry: &Entry) -> Option<Layout> {
    let [twin, shadows, reads, log] = Store::ALL.map(|store| {
        entry.index(store).and(entry.table(store)).map(|heap| (heap, entry.index_name(store)))
    });
    let heaps = [twin?, shadows?, reads?, log?];
    let columns = table.columns();
    let place_of = |column: &Column| {
        let (place, stored_type) = catalog::column_named(heaps[0].0, &column.name)?;
        (stored_type == column.base_type).then_some(place)
    };
    let places: Vec<_> = columns
        .iter()
        .map(|column| Some((column.position, place_of(column)?)))
        .collect::<Option<_>>()?;
    let mirrors_table = places.len() == table.width()
        && places.iter().all(|&(position, place)| place == position + TAG_COLUMNS);
    let key = Key::choose(table, &entry.key);
    if key.as_ref().map_or(Vec::new(), Key::names) != entry.key {
        return None;
    }
    let (positions, stored_key) = match &key {
        Some(key) => key
            .columns
            .iter()
            .filter_map(|column| Some((column.position, place_of(column)?)))
            .unzip(),
        None => (vec![table.width()], vec![NUMBER]),
    };
    let (twin_indexes, unmatched_indexes) = load_links(
        table,
        &heaps[0].1,
        key.as_ref().filter(|key| key.plainly_ordered).map(|key| key.index),
    );
    Some(Layout {
        columns,
        width: table.width(),
        places,
        mirrors_table,
        key: positions,
        stored_key,
        key_index: key.as_ref().map(|key| key.index),
        key_is_deferrable: key.is_some_and(|key| key.deferrable),
        referenceable: if table.is_view() { Vec::new() } else { table.referenceable_columns() },
        heaps,
        reads_index: entry.index(Store::Reads)?,
        twin_indexes,
        unmatched_indexes,
    })
}

/// The table's indexes that have a twin index, and those that should have one.
fn load_links(
    table: Rel,
    twin_key_index: &str,
    served: Option<Oid>,
) -> (Rc<[(Oid, String)]>, Vec<Oid>) {
    let listed = schema::get().twin_index.read();
    let (mut links, mut unmatched) = (Vec::new(), Vec::new());
    for index in table.indexes() {
        let twin = if served == Some(index.oid()) {
            Some(twin_key_index.to_owned())
        } else {
            let twin = listed
                .matching(View::now(), &[index.oid().to_sql()])
                .forward()
                .map(|row| row.read::<String>(1));
            twin.filter(|twin| catalog::relation_named(schema::get().store, twin).is_some())
        };
        // A summary of the shared twin would select nothing, and an approximate search of it would miss rows.
        let wants_twin = index.definition().indisvalid
            && index.access_method() != BRIN_AM_OID
            && !index.only_orders_by_distance();
        match twin {
            Some(twin) => links.push((index.oid(), twin)),
            None if wants_twin => unmatched.push(index.oid()),
            None => {}
        }
    }
    (links.into(), unmatched)
}
