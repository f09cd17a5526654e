//! Refuses what a statement's parse tree does not show, as the statement reaches for the object.

use crate::branch::errors::{denied, unsupported};
use crate::branch::overlay::migration;
use crate::branch::{confinement, schema, session, storage};
use crate::pg::access_hook::Access;
use crate::pg::relation::Open;
use crate::pg::{Oid, boundary, catalog, identity, spi};
use pgrx::pg_sys::{self, ObjectAccessType};

/// Those that change a sequence, a large object or the WAL; and `pg_notify`, where no plan has replaced it.
const WRITING_FUNCTIONS: [u32; 15] = [
    pg_sys::F_SETVAL_REGCLASS_INT8,
    pg_sys::F_SETVAL_REGCLASS_INT8_BOOL,
    pg_sys::F_LO_CREAT,
    pg_sys::F_LO_CREATE,
    pg_sys::F_LO_FROM_BYTEA,
    pg_sys::F_LO_IMPORT_TEXT,
    767, // lo_import(text, oid), which pg_sys does not name
    pg_sys::F_LO_PUT,
    pg_sys::F_LO_TRUNCATE,
    pg_sys::F_LO_TRUNCATE64,
    pg_sys::F_LO_UNLINK,
    pg_sys::F_LOWRITE,
    3577, // pg_logical_emit_message of text, whose name in pg_sys differs by version
    3578, // the same of bytea
    pg_sys::F_PG_NOTIFY,
];

pub fn on_access(access: &Access) {
    use ObjectAccessType::*;
    let object = access.object;
    match access.kind {
        OAT_POST_CREATE | OAT_POST_ALTER | OAT_DROP | OAT_TRUNCATE
            if access.class == pg_sys::RelationRelationId =>
        {
            boundary(|| protect_main(object))
        }
        OAT_FUNCTION_EXECUTE
            if !catalog::is_builtin(object) || WRITING_FUNCTIONS.contains(&object.to_u32()) =>
        {
            boundary(|| check_function(object))
        }
        OAT_NAMESPACE_SEARCH if migration::is_running_ddl() => boundary(|| protect_store(object)),
        _ => {}
    }
}

fn check_function(function: Oid) {
    let name = || catalog::function_name(function).unwrap_or_default();
    if !catalog::is_builtin(function) {
        // It may have been installed after the role was confined.
        if confinement::applies() && name().starts_with("dblink") {
            confinement::refuse("open another connection");
        }
    } else if spi::is_running_catalog_query() {
        // ramal numbers its branches with `setval`.
    } else if session::in_branch() {
        unsupported(&format!("calling {}", name())).raise();
    } else if function.to_u32() != pg_sys::F_PG_NOTIFY {
        confinement::refuse(&format!("call {}", name()));
    }
}

/// Stops what the utility hook could not foresee, such as an explained EXECUTE of a SELECT INTO.
fn protect_main(relation: Oid) {
    let is_lasting = || Open::pin(relation).is_some_and(|relation| !relation.is_temporary());
    if !storage::is_maintaining()
        && (session::in_branch() || confinement::applies())
        && is_lasting()
    {
        if session::in_branch() {
            unsupported("creating or changing a lasting relation").raise();
        }
        confinement::refuse("create or change a lasting relation");
    }
}

/// A table's owner owns its stores too, and `pg_read_all_data` would let that role name them.
fn protect_store(searched: Oid) {
    if schema::find().is_some_and(|schema| schema.store == searched)
        && !identity::is_superuser(identity::current_user())
    {
        denied(
            "only ramal changes the tables in ramal_store",
            "Change the table itself; its storage follows.",
        )
        .raise();
    }
}
