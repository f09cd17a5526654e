//! Notes which relations a DDL statement changes, so that their storage can follow; and refuses the functions that
//! write outside any table.

use super::side;
use crate::branch::errors::{denied, unsupported};
use crate::branch::storage::follow::{self, Migration};
use crate::branch::{confinement, schema, session, storage};
use crate::pg::backend::{self, Event, Local, Subtransaction};
use crate::pg::ddl::Retyping;
use crate::pg::relation::Open;
use crate::pg::utility::Utility;
use crate::pg::{Oid, boundary, catalog, identity};
use pgrx::pg_sys::{self, ObjectAccessType};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};

enum Change {
    Altered,
    Dropped(String),
    ColumnAdded(i16),
    ColumnDropped(String),
    IndexDropped,
}

static CHANGES: Local<RefCell<Vec<(Subtransaction, Oid, Change)>>> = Local::new(Vec::new());
/// The DDL statements that are running.
static DDL: Local<RefCell<Vec<Subtransaction>>> = Local::new(Vec::new());
static NEXT: Local<Cell<pg_sys::object_access_hook_type>> = Local::cell(None);

pub fn install() {
    // SAFETY: the library is being preloaded, so no statement is running.
    NEXT.set(unsafe { (&raw mut pg_sys::object_access_hook).replace(Some(on_access)) });
}

unsafe extern "C-unwind" fn on_access(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    column: c_int,
    argument: *mut c_void,
) {
    // SAFETY: passes on what Postgres passed.
    NEXT.get().inspect(|next| unsafe { next(access, class, object, column, argument) });
    let changes = [
        ObjectAccessType::OAT_POST_CREATE,
        ObjectAccessType::OAT_POST_ALTER,
        ObjectAccessType::OAT_DROP,
        ObjectAccessType::OAT_TRUNCATE,
    ];
    if class == pg_sys::RelationRelationId && changes.contains(&access) {
        boundary(|| protect_main(object));
    }
    match access {
        ObjectAccessType::OAT_FUNCTION_EXECUTE
            if !catalog::is_builtin(object) || WRITING_FUNCTIONS.contains(&object.to_u32()) =>
        {
            boundary(|| check_function(object))
        }
        ObjectAccessType::OAT_NAMESPACE_SEARCH if !DDL.borrow().is_empty() => {
            boundary(|| protect_store(object))
        }
        ObjectAccessType::OAT_POST_CREATE
        | ObjectAccessType::OAT_POST_ALTER
        | ObjectAccessType::OAT_DROP
            if class == pg_sys::RelationRelationId =>
        {
            boundary(|| note(access, object, column as i16))
        }
        _ => {}
    }
}

/// Those that change a sequence, a large object or the WAL; and `pg_notify`, where no plan has replaced it.
const WRITING_FUNCTIONS: [u32; 15] = [
    1576,
    1765,
    715,
    764,
    767,
    955,
    957,
    964,
    1004,
    3172,
    3457,
    3460,
    3577,
    3578,
    pg_sys::F_PG_NOTIFY,
];

fn check_function(function: Oid) {
    let name = || catalog::function_name(function).unwrap_or_default();
    if !catalog::is_builtin(function) {
        // It may have been installed after the role was confined.
        if confinement::applies() && name().starts_with("dblink") {
            confinement::refuse("open another connection");
        }
    } else if crate::pg::spi::is_running_catalog_query() {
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

/// A relation that is being created is not in the catalogs' view yet, and has no storage either.
fn note(access: ObjectAccessType::Type, relation: Oid, column: i16) {
    let Some(class) =
        catalog::class(relation).filter(|class| !class.temporary && !backend::is_upgrading())
    else {
        return;
    };
    if schema::find().is_none_or(|schema| [schema.own, schema.store].contains(&class.schema)) {
        return;
    }
    let (relation, change) = match (class.kind, access, column) {
        // SAFETY: a catalog lookup for an index that still exists.
        (pg_sys::RELKIND_INDEX, ObjectAccessType::OAT_DROP, _) => {
            (unsafe { pg_sys::IndexGetRelation(relation, false) }, Change::IndexDropped)
        }
        (kind, ..)
            if ![
                pg_sys::RELKIND_RELATION,
                pg_sys::RELKIND_PARTITIONED_TABLE,
                pg_sys::RELKIND_VIEW,
            ]
            .contains(&kind) =>
        {
            return;
        }
        (_, ObjectAccessType::OAT_DROP, 0) => {
            (relation, Change::Dropped(catalog::relation_name(relation)))
        }
        (_, ObjectAccessType::OAT_DROP, _) => {
            (relation, Change::ColumnDropped(catalog::column_name(relation, column)))
        }
        (_, ObjectAccessType::OAT_POST_CREATE, 1..) => (relation, Change::ColumnAdded(column)),
        _ => (relation, Change::Altered),
    };
    CHANGES.borrow_mut().push((backend::subtransaction(), relation, change));
}

/// How much of the two lists belongs to the statements around this one.
#[derive(Clone, Copy)]
pub struct Earlier {
    changes: usize,
    statements: usize,
}

pub fn begin(statement: Utility) -> Earlier {
    if statement.drops_extension(c"ramal")
        && schema::find().is_some()
        && catalog::owns_extension(c"ramal")
    {
        side::step_aside();
        follow::drop_everything();
    }
    let earlier = Earlier { changes: CHANGES.borrow().len(), statements: DDL.borrow().len() };
    if statement.is_ddl() {
        DDL.borrow_mut().push(backend::subtransaction());
    }
    earlier
}

pub fn end(statement: Utility, earlier: Earlier) {
    DDL.borrow_mut().truncate(earlier.statements);
    if CHANGES.borrow().len() <= earlier.changes {
        return;
    }
    // An event trigger's statement runs inside the one that fired it, which has to be followed first.
    let outer: Vec<Oid> =
        CHANGES.borrow()[..earlier.changes].iter().map(|&(_, relation, _)| relation).collect();
    let changes = CHANGES
        .borrow_mut()
        .extract_if(earlier.changes.., |(_, relation, _)| !outer.contains(relation))
        .collect();
    backend::next_command();
    if schema::find().is_some() {
        crate::pg::tuple::with_active_snapshot(|| follow_all(statement, changes));
    }
}

fn follow_all(statement: Utility, changes: Vec<(Subtransaction, Oid, Change)>) {
    let (mut migrations, mut lost_indexes) = (BTreeMap::<u32, Migration>::new(), Vec::new());
    for (_, relation, change) in changes {
        if let Change::IndexDropped = change {
            lost_indexes.push(relation);
            continue;
        }
        let migration = migrations.entry(relation.to_u32()).or_default();
        match change {
            Change::Dropped(name) => migration.dropped = Some(name),
            Change::ColumnAdded(number) if Open::pin(relation).is_some() => {
                migration.added_columns.push(catalog::column_name(relation, number))
            }
            Change::ColumnDropped(name) => migration.dropped_columns.push(name),
            _ => {}
        }
    }
    for (relation, mut migration) in migrations {
        migration.ungenerated_columns = statement.ungenerated_columns();
        migration.renamed_column = statement.renamed_column();
        // SAFETY: the statement outlives this call.
        migration.retyped_columns = unsafe { Retyping::all_in(statement.raw()) };
        follow::follow(relation.into(), &migration);
    }
    lost_indexes.dedup();
    lost_indexes.into_iter().for_each(follow::follow_dropped_index);
}

pub fn on_transaction_event(event: Event) {
    let abort_from = |first| {
        CHANGES.borrow_mut().retain(|&(subtransaction, ..)| subtransaction < first);
        DDL.borrow_mut().retain(|&subtransaction| subtransaction < first);
    };
    match event {
        Event::Aborted => abort_from(0),
        Event::SubtransactionAborted(first) => abort_from(first),
        // A statement that commits on its way changes no column, and lets go of its locks.
        Event::Committing | Event::Committed => {
            let mut changes = CHANGES.borrow_mut();
            changes.retain(|(.., change)| matches!(change, Change::IndexDropped));
            changes.iter_mut().for_each(|(subtransaction, ..)| *subtransaction = 0);
        }
    }
}
