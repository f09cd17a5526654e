//! Relations, and writing their rows and index entries.

use crate::pg::Oid;
use pgrx::pg_sys;
use std::ptr::null_mut;

/// # Safety
/// `position` is within the live descriptor.
pub unsafe fn attribute(
    shape: pg_sys::TupleDesc,
    position: usize,
) -> *mut pg_sys::FormData_pg_attribute {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        return (*shape).attrs.as_mut_ptr().add(position);
        #[cfg(feature = "pg18")]
        return pg_sys::TupleDescAttr(shape, position as _);
    }
}

pub fn has_new_files(relation: &pg_sys::RelationData) -> bool {
    #[cfg(feature = "pg15")]
    return relation.rd_firstRelfilenodeSubid != 0;
    #[cfg(not(feature = "pg15"))]
    return relation.rd_firstRelfilelocatorSubid != 0;
}

/// What a table access method tells the executor about index entries after an update.
#[cfg(feature = "pg15")]
pub type UpdateIndexes = bool;
#[cfg(not(feature = "pg15"))]
pub type UpdateIndexes = pg_sys::TU_UpdateIndexes::Type;

pub fn update_indexes(all: bool) -> UpdateIndexes {
    #[cfg(feature = "pg15")]
    return all;
    #[cfg(not(feature = "pg15"))]
    return if all { pg_sys::TU_UpdateIndexes::TU_All } else { pg_sys::TU_UpdateIndexes::TU_None };
}

/// # Safety
/// As for `heap_update`.
pub unsafe fn heap_update(
    table: pg_sys::Relation,
    (old, new): (pg_sys::ItemPointer, pg_sys::HeapTuple),
    (command, crosscheck, wait): (pg_sys::CommandId, pg_sys::Snapshot, bool),
    failure: *mut pg_sys::TM_FailureData,
    mode: *mut pg_sys::LockTupleMode::Type,
) -> pg_sys::TM_Result::Type {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::heap_update(table, old, new, command, crosscheck, wait, failure, mode);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::heap_update(
            table, old, new, command, crosscheck, wait, failure, mode, &mut 0,
        );
    }
}

/// # Safety
/// The slot holds a row of the open relation of `target`, whose indexes are open.
pub unsafe fn insert_index_entries(
    target: *mut pg_sys::ResultRelInfo,
    slot: *mut pg_sys::TupleTableSlot,
    state: *mut pg_sys::EState,
) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        pg_sys::ExecInsertIndexTuples(target, slot, state, false, false, null_mut(), null_mut());
        #[cfg(not(feature = "pg15"))]
        pg_sys::ExecInsertIndexTuples(
            target,
            slot,
            state,
            false,
            false,
            null_mut(),
            null_mut(),
            false,
        );
    }
}

/// Builds an index without checking the rights to its schema.
///
/// # Safety
/// `statement` has been transformed for this table.
pub unsafe fn define_index(table: Oid, statement: *mut pg_sys::IndexStmt) {
    let none = Oid::INVALID;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        pg_sys::DefineIndex(table, statement, none, none, none, false, false, false, false, true);
        #[cfg(not(feature = "pg15"))]
        pg_sys::DefineIndex(
            table, statement, none, none, none, -1, false, false, false, false, true,
        );
    }
}

pub fn counted_table(status: &pg_sys::PgStat_TableStatus) -> Oid {
    #[cfg(feature = "pg15")]
    return status.t_id;
    #[cfg(not(feature = "pg15"))]
    return status.id;
}
