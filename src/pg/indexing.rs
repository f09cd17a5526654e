//! What an index would hold for a row. Both types run the index's functions as the current user.

use super::relation::Rel;
use super::tuple::{OwnedSlot, Row, Slot};
use super::value::Value;
use super::{Datum, compat, memory};
use pgrx::pg_sys;
use std::ptr::null_mut;

/// Lives in the memory context that it was made in, and needs no cleaning up.
#[derive(Clone, Copy)]
pub struct IndexValues {
    info: *mut pg_sys::IndexInfo,
    predicate: *mut pg_sys::ExprState,
    executor: *mut pg_sys::EState,
}

impl IndexValues {
    pub fn new(index: Rel) -> Self {
        // SAFETY: the index is open.
        unsafe {
            let (info, executor) =
                (pg_sys::BuildIndexInfo(index.raw()), pg_sys::CreateExecutorState());
            pg_sys::MakePerTupleExprContext(executor);
            Self {
                info,
                predicate: pg_sys::ExecPrepareQual((*info).ii_Predicate, executor),
                executor,
            }
        }
    }

    /// `None` if a partial index leaves the row out. The values live until the next call.
    pub fn of(self, row: Slot) -> Option<Row> {
        const MAX: usize = pg_sys::INDEX_MAX_KEYS as usize;
        let (mut datums, mut nulls) = ([Datum::null(); MAX], [false; MAX]);
        // SAFETY: the slot has the row type of the index's table.
        unsafe {
            let context = (*self.executor).es_per_tuple_exprcontext;
            pg_sys::MemoryContextReset((*context).ecxt_per_tuple_memory);
            (*context).ecxt_scantuple = row.raw();
            pg_sys::ExecQual(self.predicate, context).then(|| {
                pg_sys::FormIndexDatum(
                    self.info,
                    row.raw(),
                    self.executor,
                    datums.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                );
                (0..(*self.info).ii_NumIndexAttrs as usize)
                    .map(|place| (!nulls[place]).then_some(datums[place]))
                    .collect()
            })
        }
    }
}

/// Inserts rows into a heap and all its indexes.
pub struct Inserter {
    table: Rel,
    slot: OwnedSlot,
    target: *mut pg_sys::ResultRelInfo,
    executor: *mut pg_sys::EState,
}

impl Inserter {
    pub fn new(table: Rel) -> Self {
        // SAFETY: the table is open, and locked for writing by the caller.
        unsafe {
            let target = memory::boxed(pg_sys::ResultRelInfo::default());
            pg_sys::InitResultRelInfo(target, table.raw(), 0, null_mut(), 0);
            pg_sys::ExecOpenIndices(target, false);
            Self {
                table,
                slot: OwnedSlot::new(table),
                target,
                executor: pg_sys::CreateExecutorState(),
            }
        }
    }

    pub fn insert(&self, row: &[Value]) {
        let slot = self.slot.store(self.table, row).raw();
        // SAFETY: the slot has the table's row type.
        unsafe {
            pg_sys::simple_table_tuple_insert(self.table.raw(), slot);
            memory::within((*self.executor).es_query_cxt, || {
                compat::insert_index_entries(self.target, slot, self.executor)
            });
            if let Some(context) = (*self.executor).es_per_tuple_exprcontext.as_ref() {
                pg_sys::MemoryContextReset(context.ecxt_per_tuple_memory);
            }
        }
    }
}

impl Drop for Inserter {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: undoes `new`.
            unsafe {
                pg_sys::ExecCloseIndices(self.target);
                pg_sys::FreeExecutorState(self.executor);
            }
        }
    }
}
