//! Notes which relations a DDL statement changes, so that their storage can follow.

use super::side;
use crate::branch::schema;
use crate::branch::storage::follow::{self, Migration};
use crate::pg::access_hook::{self, Access};
use crate::pg::backend::{self, Event, Local, Subtransaction};
use crate::pg::ddl::Retyping;
use crate::pg::relation::Open;
use crate::pg::utility::Utility;
use crate::pg::{Oid, boundary, catalog};
use pgrx::pg_sys::{self, ObjectAccessType};
use std::cell::RefCell;
use std::collections::BTreeMap;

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

pub fn install() {
    access_hook::watch(on_access);
}

pub fn is_running_ddl() -> bool {
    !DDL.borrow().is_empty()
}

fn on_access(access: &Access) {
    use ObjectAccessType::{OAT_DROP, OAT_POST_ALTER, OAT_POST_CREATE};
    if access.class == pg_sys::RelationRelationId
        && matches!(access.kind, OAT_POST_CREATE | OAT_POST_ALTER | OAT_DROP)
    {
        boundary(|| note(access.kind, access.object, access.column));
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
