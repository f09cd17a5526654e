//! Watching the rows that pass through a plan node.

use super::{executor, prepare, reads};
use crate::branch::log::recorder;
use crate::pg::backend::{Local, empty_map};
use crate::pg::tuple::Slot;
use crate::pg::{boundary, memory};
use pgrx::pg_sys::{
    self, ModifyTableState, PlanState, ResultRelInfo, TupleTableSlot, ffi::pg_guard_ffi_boundary,
};
use rustc_hash::FxHashMap;
use std::cell::RefCell;

unsafe extern "C-unwind" {
    fn ExecFindPartition(
        writer: *mut ModifyTableState,
        root: *mut ResultRelInfo,
        routing: *mut pg_sys::PartitionTupleRouting,
        slot: *mut TupleTableSlot,
        executor: *mut pg_sys::EState,
    ) -> *mut ResultRelInfo;
}

#[derive(Default)]
pub struct Watch {
    node: usize,
    next_row: pg_sys::ExecProcNodeMtd,
    /// The node is one of several in its statement that write.
    pub writes: bool,
    /// The INSERT that will route each of the node's rows to a partition.
    pub routes_for: *mut ModifyTableState,
    /// The positions of `tableoid` columns, each with a `ctid` after it.
    pub read_rows: Vec<usize>,
}

static WATCHES: Local<RefCell<FxHashMap<usize, *mut Watch>>> = Local::new(empty_map());

impl Drop for Watch {
    fn drop(&mut self) {
        WATCHES.borrow_mut().remove(&self.node);
    }
}

/// The watch lasts as long as the node's executor.
///
/// # Safety
/// The node is initialized and has not run.
pub unsafe fn watch<'a>(node: *mut PlanState) -> &'a mut Watch {
    let known = WATCHES.borrow().get(&(node as usize)).copied();
    // SAFETY: the caller's promise. Postgres calls `ExecProcNodeReal`, or copies it, on the node's first run.
    unsafe {
        &mut *known.unwrap_or_else(|| {
            let next_row = (*node).ExecProcNodeReal.replace(next_row);
            let watch = Watch {
                node: node as usize,
                next_row,
                writes: false,
                routes_for: std::ptr::null_mut(),
                read_rows: Vec::new(),
            };
            let watch = memory::within((*(*node).state).es_query_cxt, || memory::owned(watch));
            WATCHES.borrow_mut().insert(node as usize, watch);
            watch
        })
    }
}

unsafe extern "C-unwind" fn next_row(node: *mut PlanState) -> *mut TupleTableSlot {
    let watch = WATCHES.borrow()[&(node as usize)];
    // SAFETY: the watch lives as long as the node. After an error, the statement's frame is dropped whole.
    unsafe {
        let watch = &*watch;
        let outer = watch.writes.then(|| recorder::enter_node(node as usize));
        let slot = watch.next_row.expect("a node that can run")(node);
        outer.map(recorder::enter_node);
        if !slot.is_null() && (*slot).tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 == 0 {
            boundary(|| {
                watch
                    .read_rows
                    .iter()
                    .for_each(|&position| reads::note(Slot::from_raw(slot), position));
                watch
                    .routes_for
                    .as_mut()
                    .into_iter()
                    .for_each(|writer| prepare_partition(writer, slot));
            });
        }
        slot
    }
}

/// Routes the row ahead of the executor, so that only the partitions that get rows are patched.
unsafe fn prepare_partition(writer: &mut ModifyTableState, slot: *mut TupleTableSlot) {
    // SAFETY: the slot holds the row as the root has it, and routing it twice gives one answer.
    unsafe {
        let (root, routing, state) =
            (writer.rootResultRelInfo, writer.mt_partition_tuple_routing, writer.ps.state);
        let target =
            &mut *pg_guard_ffi_boundary(|| ExecFindPartition(writer, root, routing, slot, state));
        let partition = &*target.ri_RelationDesc;
        prepare::prepare_target(partition.rd_id, executor::is_upsert(writer));
        // The executor took its copy of the triggers before the patch.
        if let Some(triggers) = partition.trigdesc.as_mut().filter(|all| {
            target.ri_TrigDesc.as_ref().is_some_and(|copy| copy.numtriggers + 2 == all.numtriggers)
        }) {
            let count = triggers.numtriggers as usize;
            memory::within((*state).es_query_cxt, || {
                target.ri_TrigDesc = pg_sys::CopyTriggerDesc(triggers);
                target.ri_TrigFunctions =
                    pg_sys::palloc0(count * size_of::<pg_sys::FmgrInfo>()).cast();
                target.ri_TrigWhenExprs =
                    pg_sys::palloc0(count * size_of::<*mut pg_sys::ExprState>()).cast();
                if !target.ri_TrigInstrument.is_null() {
                    target.ri_TrigInstrument =
                        pg_sys::InstrAlloc(count as _, (*state).es_instrument, false);
                }
            });
        }
    }
}
