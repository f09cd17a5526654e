//! Removing what a branch has stored, once it is no longer needed.

use super::errors::bad_argument;
use super::log::transaction;
use super::record::{self, Content};
use super::storage::{self, Storage, Store, Tag};
use super::{schema, touched};
use crate::pg::heap::Scan;
use crate::pg::relation::Lock;
use crate::pg::tuple::View;
use crate::pg::value::{ToSql, Value};
use crate::pg::{Oid, backend, check_for_interrupts, spi};
use rustc_hash::FxHashSet;

/// Keeps the log, and unless the merge recorded its own, the diff. `unanchored` are tables known to have no anchor.
pub fn after_finishing(content: Content, keeps_diff: bool, unanchored: &FxHashSet<Oid>) {
    backend::next_command();
    for_each_storage(content, |storage| {
        let keeps_all = keeps_diff && unanchored.contains(&storage.table.oid());
        let mut twins = (!keeps_all).then(|| storage.all(Store::Twin, View::now(), content));
        while let Some(twin) = twins.as_mut().and_then(Scan::forward) {
            check_for_interrupts();
            if storage::is_anchor(twin) || !keeps_diff && !Tag::of(twin).is_entry() {
                storage.twin_for_writing().delete(twin.tid());
            }
        }
        let stores = [Store::Reads].into_iter().chain((!keeps_diff).then_some(Store::Shadows));
        stores.for_each(|store| storage.heap(store).delete_matching(&[content.to_sql()]));
    });
    schema::get().settings.write().delete_matching(&[content.to_sql()]);
}

pub fn erase(content: Content) {
    backend::next_command();
    let prefix = [content.to_sql()];
    for_each_storage(content, |storage| {
        storage.twin_for_writing();
        Store::ALL.into_iter().for_each(|store| storage.heap(store).delete_matching(&prefix));
    });
    let schema = schema::get();
    [schema.statement, schema.commit, schema.settings, schema.branch_table]
        .iter()
        .for_each(|table| table.write().delete_matching(&prefix));
    transaction::note_dropped(content);
}

fn for_each_storage(content: Content, visit: impl Fn(&Storage)) {
    touched::all(content)
        .into_iter()
        .filter_map(|(relation, _)| Storage::find(relation, Lock::Read))
        .for_each(|storage| visit(&storage));
}

pub fn prune(older_than: Value) -> i64 {
    if spi::catalog("SELECT $1 < '0'").bind_as(pgrx::pg_sys::INTERVALOID, older_than).value() {
        bad_argument("older_than is negative", "Pass an age, such as '30 days'.").raise();
    }
    let sql = "DELETE FROM ramal.branch WHERE status IN ('merged', 'rejected', 'discarded') AND decided_at <= now() - $1 RETURNING content, observed";
    let pruned = spi::catalog(sql)
        .bind_as(pgrx::pg_sys::INTERVALOID, older_than)
        .rows(|row| (Content(row.get(0)), row.get::<bool>(1)));
    for &(content, observed) in &pruned {
        check_for_interrupts();
        [content].into_iter().chain(observed.then(|| content.landed())).for_each(erase);
    }
    record::announce_change();
    pruned.len() as i64
}
