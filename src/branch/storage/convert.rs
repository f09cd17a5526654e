//! Carrying the rows of branches over to a table's new columns, types and key.

use super::create::{
    create_key_indexes, declaration, drop_twin_indexes, for_each_store, without_statistics,
};
use super::layout::{self, Entry, Key};
use super::{ABSENT, CONTENT, CREATED, KIND, NUMBER, Storage, Store, Tag, is_anchor};
use crate::branch::record::{Content, set_problem};
use crate::branch::touched::{self, Touch};
use crate::pg::column::Column;
use crate::pg::ddl::{self, Expression, Retyping};
use crate::pg::heap::{self, Scan};
use crate::pg::relation::{Lock, Open, Rel};
use crate::pg::text::quote_identifier;
use crate::pg::tuple::{OwnedSlot, Row, Slot, Snapshot, View};
use crate::pg::value::{ToSql, Value};
use crate::pg::{Oid, backend, catalog, identity, spi, subtransaction};
use std::collections::BTreeSet;
use std::rc::Rc;

/// A branch's rows get what main's did: the constant default, or the value of main's row, or a new default.
pub fn add_missing_columns(table: Rel, entry: &Entry) {
    let twin = entry.table(Store::Twin).expect("storage that exists");
    let mut added = table.columns();
    added.retain(|column| catalog::column_named(twin, &column.name).is_none());
    for column in &added {
        add_column(entry, &column.name, &declaration(column));
        for store in entry.tables().into_iter().flatten() {
            identity::sandboxed(table.owner(), || ddl::copy_missing_value(table, column, store));
        }
    }
    if added.is_empty() || !table.was_rewritten() {
        return;
    }
    let columns = table.columns();
    let place_of = |name: &str| catalog::column_named(twin, name).map(|(place, _)| place);
    let places: Vec<_> =
        columns.iter().map(|column| (column.position, place_of(&column.name))).collect();
    let key = Key::choose(table, &entry.key).filter(|key| key.names() == entry.key);
    let key_index = key.as_ref().and_then(|key| Open::new(key.index, Lock::Read));
    let mut on_main = key_index.as_ref().map(|index| Scan::new(table, **index, View::now()));
    let slot = OwnedSlot::new(table);
    for column in &added {
        let Some(default) = Expression::default_of(table, column) else { continue };
        let place = place_of(&column.name).expect("the column that was just added");
        let failed =
            rewrite(table, entry, &[Store::Twin, Store::Shadows, Store::Reads], |stored| {
                let mut row = vec![None; table.width()];
                places.iter().for_each(|&(position, place)| {
                    row[position] = place.and_then(|place| stored.get(place))
                });
                let key: Row = key
                    .iter()
                    .flat_map(|key| &key.columns)
                    .map(|column| row[column.position])
                    .collect();
                let mains = on_main
                    .as_mut()
                    .filter(|_| !column.generated)
                    .and_then(|scan| scan.find(&key, |_| true));
                let value = mains
                    .map(|mains| mains.get(column.position))
                    .or_else(|| attempt(|| default.evaluate(slot.store(table, &row))))?;
                Some(vec![(place, value)])
            });
        set_problem(
            &failed,
            &format!(
                "the new column {} of {} has no valid value for a row of the branch",
                column.name,
                table.name()
            ),
        );
    }
}

fn add_column(entry: &Entry, name: &str, declaration: &str) {
    for_each_store(entry, |store| {
        format!(
            "ALTER TABLE {store} ADD {declaration}; ALTER TABLE {store} {}",
            without_statistics(name)
        )
    });
}

pub fn rename_column(entry: &Entry, old: &str, new: &str) {
    for_each_store(entry, |store| {
        format!("ALTER TABLE {store} RENAME {} TO {}", quote_identifier(old), quote_identifier(new))
    });
}

pub fn drop_column(entry: &Entry, name: &str) {
    for_each_store(entry, |store| {
        format!("ALTER TABLE {store} DROP IF EXISTS {} CASCADE", quote_identifier(name))
    });
}

/// Converts the stored values as the ALTER TABLE converted main's. A branch with a value that fails is marked.
pub fn retype_columns(table: Rel, entry: &Entry, changes: &[Retyping]) {
    let columns = table.columns();
    let changed: Vec<(&Retyping, &Column)> = changes
        .iter()
        .filter_map(|change| {
            Some((change, columns.iter().find(|column| column.name == change.column)?))
        })
        .collect();
    if changed.is_empty() {
        return;
    }
    drop_twin_indexes(table, entry, |_| true);
    if !table.was_rewritten() {
        for (_, column) in changed {
            let (name, new_type) =
                (quote_identifier(&column.name), identity::as_owner(|| column.storage_type()));
            for_each_store(entry, |store| {
                format!("ALTER TABLE {store} ALTER {name} TYPE {new_type} USING {name}::{new_type}")
            });
        }
        return;
    }
    // Every USING sees the old values, so the new ones go beside them first.
    let spare = |column: &Column| column.renamed(format!("ramal$new_{}", column.position));
    for &(change, column) in &changed {
        let spare = spare(column);
        add_column(entry, &spare.name, &declaration(&spare));
        let twin =
            Open::new(entry.table(Store::Twin).expect("storage that exists"), Lock::Exclusive)
                .expect("a locked twin");
        let (place, _) =
            catalog::column_named(twin.oid(), &spare.name).expect("the column that was just added");
        let conversion = attempt(|| change.conversion(*twin, &table.name(), column));
        conversion
            .iter()
            .for_each(|conversion| mark_writers_of_inputs(table, *twin, column, conversion));
        let failed = rewrite(table, entry, &Store::ALL, |stored| {
            Some(vec![(
                place,
                attempt(|| conversion.as_ref().map(|conversion| conversion.evaluate(stored)))??,
            )])
        });
        set_problem(
            &failed,
            &format!(
                "column {} of {} changed to a type that a value of the branch does not fit",
                column.name,
                table.name()
            ),
        );
    }
    for (_, column) in changed {
        drop_column(entry, &column.name);
        rename_column(entry, &spare(column).name, &column.name);
    }
}

/// An update that set what a USING reads, but not the converted column, would show one value and merge another.
fn mark_writers_of_inputs(table: Rel, twin: Rel, converted: &Column, conversion: &Expression) {
    let inputs: Vec<String> = twin
        .columns()
        .into_iter()
        .filter(|column| conversion.reads(column))
        .map(|column| column.name)
        .collect();
    let sql = "SELECT content FROM ramal.log_statement WHERE $1 = ANY (relations::oid[])
               AND op = 1 AND NOT nested AND assigned && $2 AND $3 <> ALL (assigned)";
    let writers = spi::catalog(sql)
        .bind(table.oid())
        .bind(&inputs)
        .bind(&converted.name)
        .rows(|row| row.get(0));
    set_problem(
        &writers,
        &format!(
            "column {} of {} has been computed anew from a column that the branch wrote",
            converted.name,
            table.name()
        ),
    );
}

/// A branch's value must not fail main's migration.
fn attempt<T>(evaluate: impl FnOnce() -> T) -> Option<T> {
    subtransaction(evaluate)
        .map_err(|error| {
            if error.is_passing() {
                error.rethrow()
            }
        })
        .ok()
}

/// Sets columns of every stored row, and returns the branches with a written value that `new_values` has none for.
/// The indexes go, to be built again on next use; so do the anchors, which no one holds while the table is locked.
fn rewrite(
    table: Rel,
    entry: &Entry,
    stores: &[Store],
    mut new_values: impl FnMut(Slot) -> Option<Vec<(usize, Value)>>,
) -> Vec<i64> {
    drop_indexes(table, entry);
    let mut failed = BTreeSet::new();
    for &store in stores {
        let stored = entry
            .table(store)
            .and_then(|store| Open::new(store, Lock::Exclusive))
            .expect("storage that exists");
        backend::next_command();
        heap::rewrite(*stored, Snapshot::latest().view(), |slot| {
            let is_twin = matches!(store, Store::Twin);
            if is_twin && is_anchor(slot) {
                return None;
            }
            let mut row = slot.row();
            match new_values(slot) {
                Some(values) => values.into_iter().for_each(|(place, value)| row[place] = value),
                None if is_twin || matches!(store, Store::Log) => {
                    _ = failed.insert(slot.read::<i64>(CONTENT))
                }
                None => {}
            }
            Some(row)
        });
    }
    failed.into_iter().collect()
}

fn drop_indexes(table: Rel, entry: &Entry) {
    // The twin is the first, as it is for a statement in a branch.
    entry.tables().into_iter().flatten().for_each(|store| drop(Open::new(store, Lock::Exclusive)));
    drop_twin_indexes(table, entry, |_| true);
    Store::ALL.into_iter().filter_map(|store| entry.index(store)).for_each(catalog::drop_relation);
    backend::next_command();
}

/// Shadows keep whole rows, so most branches carry over. One is marked if its log may not name its rows any more.
pub fn change_key(table: Rel, entry: &mut Entry, key: Vec<String>) {
    let keeps_rows = !key.is_empty();
    let sql = "SELECT content FROM ramal.log_statement WHERE $1 = ANY (relations::oid[]) GROUP BY content
               HAVING bool_or(op > 0) AND (NOT $3 OR bool_or(op > 0 AND assigned && $2 OR added && $2))";
    let mut doubtful = spi::catalog(sql)
        .bind(table.oid())
        .bind(&key)
        .bind(keeps_rows)
        .rows(|row| row.get::<i64>(0));
    let number = || if keeps_rows { 0 } else { backend::random() };
    // Main may have a created row's new key, so that gets a shadow of its own.
    let renewed = |_| Some(vec![(NUMBER, number().to_sql()), (CREATED, 0_i32.to_sql())]);
    rewrite(table, entry, &[Store::Twin], renewed);
    backend::next_command();
    entry.key = key;
    spi::catalog("UPDATE ramal.storage SET key = $2 WHERE relation = $1")
        .bind(table.oid())
        .bind(&entry.key)
        .run();
    create_key_indexes(entry);
    let layout = Rc::new(layout::load(table, entry).expect("storage that matches its table"));
    let storage = Storage::new(Open::pin(table.oid()).expect("an open table"), layout);
    for content in contents_using(table.oid()) {
        touched::note(content, table.oid(), Touch::Written);
        if !renew_shadows(&storage, content) {
            doubtful.push(content.0);
        }
    }
    set_problem(
        &doubtful,
        &format!(
            "the key of {} has changed, and no longer finds the rows that the branch wrote",
            table.name()
        ),
    );
}

pub fn contents_using(relation: Oid) -> Vec<Content> {
    let sql = "SELECT DISTINCT content FROM ramal.branch_table WHERE relation = $1 AND written";
    spi::catalog(sql).bind(relation).rows(|row| Content(row.get(0)))
}

/// Gives each row that the branch created a shadow under the new key. False if a row has no whole key.
fn renew_shadows(storage: &Storage, content: Content) -> bool {
    let mut shadows = storage.all(Store::Shadows, View::now(), content);
    let mut whole = true;
    while let Some(shadow) = shadows.forward() {
        if shadow.read::<i32>(KIND) & ABSENT != 0 {
            storage.heap(Store::Shadows).delete(shadow.tid());
        } else {
            whole &= storage.key(&storage.unpack(shadow)).all(|value| value.is_some());
        }
    }
    let mut twins = storage.all(Store::Twin, View::now(), content);
    while let Some(twin) = twins.forward() {
        let row = storage.unpack(twin);
        whole &= storage.key(&row).all(|value| value.is_some());
        if shadows.find(&storage.prefix(content, &row), |_| true).is_none() {
            storage.insert(Store::Shadows, Tag::new(content, ABSENT), &storage.only_key(&row));
        }
    }
    whole
}
