//! Keeping the mappings true through DDL, in the transaction that runs it.

use super::{forget, raise_generation};
use crate::mirror::model::{Catalog, Model, Table};
use crate::mirror::{catalog, control, lifecycle};
use crate::pg::events::Renamed;
use crate::pg::{Oid, spi};

/// For a restore, which inserts mappings without calling any function.
pub fn follow_insert() {
    lifecycle::forbid_prepare("added a table to the mirror");
    lifecycle::call_worker_at_commit(false);
}

/// Call from an event trigger on `sql_drop`.
pub fn follow_drop() {
    let dropped: Vec<Oid> = spi::catalog(
        "SELECT objid FROM pg_event_trigger_dropped_objects() d JOIN ramal.mirror_mappings m ON m.relation = d.objid
         WHERE d.classid = 'pg_class'::regclass AND d.objsubid = 0",
    )
    .rows(|row| row.get(0));
    if !dropped.is_empty() {
        forget(dropped);
    }
}

/// Call from an event trigger on `ddl_command_end`. Mappings hold names, as numbers do not survive a dump.
pub fn follow_rename(renamed: Renamed) {
    let target = spi::catalog("SELECT objid FROM pg_event_trigger_ddl_commands()")
        .first(|row| row.get::<Oid>(0));
    let Some(target) = target.filter(|_| control::has_mappings()) else { return };
    let (change, from, to) = match &renamed {
        Renamed::EnumLabel => return recopy_users_of(&catalog::latest(), target.to_u32()),
        Renamed::Column { from, to } => (include_str!("rename_column.sql"), from, to),
        Renamed::Constraint { from, to } => (
            "UPDATE ramal.mirror_mappings SET edges = edges - $2 || jsonb_build_object($3, edges -> $2)
             WHERE edges ? $2
                 AND relation = (SELECT coalesce(pg_partition_root(conrelid), conrelid) FROM pg_constraint WHERE oid = $1)",
            from,
            to,
        ),
    };
    spi::catalog(change).bind(target).bind(from).bind(to).run();
}

/// A new name for an enum's label changes values without changing a row.
fn recopy_users_of(catalog: &Catalog, enum_type: u32) {
    let uses_it = |table: &&Table| {
        table.properties.iter().any(|p| catalog.closure_of(p.sql_type).contains(&enum_type))
    };
    raise_generation(Some(
        Model::derive(catalog)
            .tables
            .iter()
            .filter(uses_it)
            .map(|table| table.relation.into())
            .collect(),
    ));
}
