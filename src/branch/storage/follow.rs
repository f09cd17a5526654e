//! Following a migration on main, in its own transaction.
//!
//! Columns follow at once, while the statement still says what it meant, and so that the storage keeps nothing
//! alive that the next statement may drop. Keys and new indexes follow on next use: a restore adds them late.

use super::create::{
    announce_change, drop_twin_indexes, follow_row_security, for_each_store, patiently, role,
};
use super::layout::Entry;
use super::{Store, convert};
use crate::branch::record::set_problem;
use crate::branch::schema;
use crate::pg::ddl::{self, Retyping};
use crate::pg::relation::{Lock, Open, Rel};
use crate::pg::{Code, Error, Oid, catalog, spi};

/// What one statement did to one relation.
#[derive(Default)]
pub struct Migration {
    /// The name that it had, if it was dropped.
    pub dropped: Option<String>,
    pub added_columns: Vec<String>,
    pub dropped_columns: Vec<String>,
    pub ungenerated_columns: Vec<String>,
    pub renamed_column: Option<(String, String)>,
    pub retyped_columns: Vec<Retyping>,
}

pub fn follow(relation: Oid, migration: &Migration) {
    let entry = Entry::of(relation);
    if let Some(name) = &migration.dropped {
        if entry.is_some() {
            drop_storage(
                relation,
                &format!("table {name}, which the branch wrote, has been dropped"),
            );
        }
        return forget_relation(relation, name);
    }
    let Some(table) = Open::new(relation, Lock::Read) else { return };
    if entry.is_some() || table.has_descendants() {
        follow_in_log(*table, migration);
    }
    if let Some(entry) = entry.filter(|entry| entry.tables().is_some()) {
        follow_in_storage(*table, &entry, migration);
    }
}

fn follow_in_log(table: Rel, migration: &Migration) {
    let oid = table.oid();
    if let Some((old, new)) = &migration.renamed_column {
        let sql = "UPDATE ramal.log_statement SET assigned = array_replace(assigned, $2, $3), added = array_replace(added, $2, $3)
                   WHERE target = $1 AND $2 = ANY (assigned || added)";
        spi::catalog(sql).bind(oid).bind(old).bind(new).run();
    }
    for column in &migration.dropped_columns {
        let sql = "UPDATE ramal.log_statement SET assigned = array_remove(assigned, $2) WHERE target = $1 AND $2 = ANY (assigned)
                   RETURNING content, entries > 0 AND NOT nested";
        let writers = spi::catalog(sql)
            .bind(oid)
            .bind(column)
            .rows(|row| row.get::<bool>(1).then(|| row.get::<i64>(0)));
        let problem = format!(
            "column {column} of {}, which the branch wrote, has been dropped",
            table.name()
        );
        set_problem(&writers.into_iter().flatten().collect::<Vec<_>>(), &problem);
    }
    for column in &migration.ungenerated_columns {
        let sql = "SELECT content FROM ramal.log_statement WHERE target = $1 AND op < 2 AND entries > 0 AND NOT nested";
        let problem = format!(
            "column {column} of {} is no longer generated, so the branch's writes would not set it",
            table.name()
        );
        set_problem(&spi::catalog(sql).bind(oid).rows(|row| row.get(0)), &problem);
    }
    // A constant default has gone into the logged rows too. Any other is left to the merge.
    let mut added = migration.added_columns.clone();
    added.retain(|column| {
        catalog::with_descendants(oid, Lock::Read)
            .into_iter()
            .all(|table| ddl::missing_value(table, column).is_none())
    });
    if !added.is_empty() {
        let sql = "UPDATE ramal.log_statement SET added = added || $2
                   WHERE target = $1 AND op = 0 AND content IN (SELECT content FROM ramal.branch WHERE status IN ('open', 'proposed'))";
        spi::catalog(sql).bind(oid).bind(&added).run();
    }
}

fn follow_in_storage(table: Rel, entry: &Entry, migration: &Migration) {
    let twin = entry.table(Store::Twin).expect("storage that exists");
    if let Some((old, new)) = migration
        .renamed_column
        .as_ref()
        .filter(|(old, _)| catalog::column_named(twin, old).is_some())
    {
        convert::rename_column(entry, old, new);
        let sql = "UPDATE ramal.storage SET key = array_replace(key, $2, $3) WHERE relation = $1";
        spi::catalog(sql).bind(table.oid()).bind(old).bind(new).run();
    }
    convert::retype_columns(table, entry, &migration.retyped_columns);
    migration.dropped_columns.iter().for_each(|column| convert::drop_column(entry, column));
    convert::add_missing_columns(table, entry);
    follow_row_security(table, entry);
    if Open::pin(twin).is_some_and(|twin| twin.owner() != table.owner()) {
        for_each_store(entry, |store| {
            format!("ALTER TABLE {store} OWNER TO {}", role(table.owner()))
        });
    }
}

/// Drops the twin indexes that no index of the table stands behind any more, as they may depend on a function
/// that is to go next. After a restore that is all of them.
pub fn follow_dropped_index(relation: Oid) {
    let Some((table, entry)) = Open::new(relation, Lock::Read).zip(Entry::of(relation)) else {
        return;
    };
    let sql = "SELECT twin FROM ramal.twin_index JOIN pg_index ON indexrelid = original WHERE relation = $1";
    let wanted = spi::catalog(sql).bind(relation).rows(|row| row.get::<String>(0));
    patiently(|| {
        drop_twin_indexes(*table, &entry, |name| wanted.iter().all(|twin| !name.starts_with(twin)))
    });
}

pub fn drop_storage(relation: Oid, problem: &str) {
    let writers: Vec<i64> =
        convert::contents_using(relation).iter().map(|content| content.0).collect();
    set_problem(&writers, problem);
    if let Some(entry) = Entry::of(relation) {
        Store::ALL
            .into_iter()
            .filter_map(|store| entry.table(store))
            .for_each(catalog::drop_relation);
    }
    let sql = "WITH indexes AS (DELETE FROM ramal.twin_index WHERE relation = $1),
                    branches AS (DELETE FROM ramal.branch_table WHERE relation = $1),
                    statements AS (UPDATE ramal.log_statement SET relations = array_remove(relations, $1::regclass)
                                   WHERE $1 = ANY (relations::oid[]))
               DELETE FROM ramal.storage WHERE relation = $1";
    spi::catalog(sql).bind(relation).run();
    announce_change();
}

/// Its OID could come to mean another relation, as it would after a restore.
fn forget_relation(relation: Oid, name: &str) {
    let sql = "WITH passing AS (DELETE FROM ramal.passthrough WHERE relation = $1)
               UPDATE ramal.log_statement SET target = nullif(target, $1), via = nullif(via, $1) WHERE $1 IN (target, via)
               RETURNING content, entries > 0 AND NOT nested";
    let writers =
        spi::catalog(sql).bind(relation).rows(|row| row.get::<bool>(1).then(|| row.get::<i64>(0)));
    set_problem(
        &writers.into_iter().flatten().collect::<Vec<_>>(),
        &format!("{name}, which the branch wrote, has been dropped"),
    );
}

/// The stores are not members of the extension, or a dump would leave them out; so DROP EXTENSION needs this first.
pub fn drop_everything() {
    let unfinished: i64 =
        spi::catalog("SELECT count(*) FROM ramal.branch WHERE status IN ('open', 'proposed')")
            .value();
    if unfinished > 0 {
        Error::new(
            Code::WARNING,
            format!(
                "open_branches: dropping ramal discards {unfinished} open or proposed branches"
            ),
        )
        .hint("To keep them, roll this transaction back if you still can, and merge them first.")
        .warn();
    }
    let sql = "SELECT oid FROM pg_class WHERE relnamespace = $1 AND relkind = 'r'";
    spi::catalog(sql)
        .bind(schema::get().store)
        .rows(|row| row.get(0))
        .into_iter()
        .for_each(catalog::drop_relation);
}
