//! Planning a query by hand, and running parts of its plan again and again with new parameters.

use super::backend::Local;
use super::tuple::View;
use super::value::Value;
use super::{Datum, Oid, boundary, identity, list, memory};
use pgrx::pg_sys::{self, Node, NodeTag, PlanState, Query, QueryDesc, TupleTableSlot, Var};
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

/// Resolves the names as a superuser, which runs no one's code; privileges are checked when the plan starts.
///
/// # Safety
/// `text` is a C string with one statement that has no literal of a user's type.
pub unsafe fn analyze(text: *const c_char, types: &[Oid]) -> *mut Query {
    // SAFETY: the caller's promise.
    identity::as_owner(|| unsafe {
        pg_sys::parse_analyze_fixedparams(
            list::nth(pg_sys::pg_parse_query(text), 1),
            text,
            types.as_ptr(),
            types.len() as c_int,
            null_mut(),
        )
    })
}

static STARTING: Local<Cell<*mut QueryDesc>> = Local::cell(null_mut());

/// Whether this is the query that [`start`] is starting.
pub fn is_starting(query: *mut QueryDesc) -> bool {
    STARTING.get() == query
}

/// Makes `view` the active snapshot until [`finish`].
///
/// # Safety
/// The plan takes parameters of these types, and outlives the result, as do the text and the snapshot.
pub unsafe fn start(
    plan: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    types: &[Oid],
    view: View,
) -> *mut QueryDesc {
    // SAFETY: the caller's promise.
    unsafe {
        let parameters = pg_sys::makeParamList(types.len() as c_int);
        for (parameter, &ptype) in
            (*parameters).params.as_mut_slice(types.len()).iter_mut().zip(types)
        {
            *parameter =
                pg_sys::ParamExternData { value: Datum::null(), isnull: true, pflags: 0, ptype };
        }
        pg_sys::PushActiveSnapshot(view.raw());
        let query = pg_sys::CreateQueryDesc(
            plan,
            text,
            view.raw(),
            null_mut(),
            pg_sys::None_Receiver,
            parameters,
            null_mut(),
            0,
        );
        STARTING.set(query);
        let _done = scopeguard::guard((), |()| STARTING.set(null_mut()));
        pg_sys::ExecutorStart(query, 0);
        query
    }
}

/// # Safety
/// The query is running, and the values have its parameters' types from `first` on.
pub unsafe fn bind(query: *mut QueryDesc, first: usize, values: impl Iterator<Item = Value>) {
    // SAFETY: the caller's promise.
    let parameters =
        unsafe { (*(*query).params).params.as_mut_slice((*(*query).params).numParams as usize) };
    for (parameter, value) in parameters[first..].iter_mut().zip(values) {
        (parameter.value, parameter.isnull) = (value.unwrap_or(Datum::null()), value.is_none());
    }
}

/// Starts a node over, and returns its first row.
///
/// # Safety
/// The node belongs to the running query.
pub unsafe fn first_row(
    query: *mut QueryDesc,
    node: *mut PlanState,
) -> Option<*mut TupleTableSlot> {
    // SAFETY: the caller's promise, and the cast follows the tag.
    memory::within(unsafe { (*(*query).estate).es_query_cxt }, || unsafe {
        let next_row = || {
            let next_row = (*node).ExecProcNodeReal.expect("a node that can run");
            let row = pg_sys::ffi::pg_guard_ffi_boundary(|| next_row(node));
            row.as_ref()
                .filter(|row| row.tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 == 0)
                .map(|_| row)
        };
        // Restarting a TID scan's table scan asks the kernel for the table's size, which matters only once it has grown.
        if (*node).type_ == NodeTag::T_TidScanState {
            let table_scan = &raw mut (*node.cast::<pg_sys::ScanState>()).ss_currentScanDesc;
            let begun = table_scan.replace(null_mut());
            pg_sys::ExecReScan(node);
            *table_scan = begun;
            if let Some(row) = next_row() {
                return Some(row);
            }
        }
        pg_sys::ExecReScan(node);
        next_row()
    })
}

/// # Safety
/// The query is running, and is not used again.
pub unsafe fn finish(query: *mut QueryDesc) {
    // SAFETY: the caller's promise.
    unsafe {
        let parameters = (*query).params;
        pg_sys::ExecutorFinish(query);
        pg_sys::ExecutorEnd(query);
        pg_sys::FreeQueryDesc(query);
        pg_sys::pfree(parameters.cast());
        pg_sys::PopActiveSnapshot();
    }
}

/// Every reference to the range table entry at `index`, from the query and from its subqueries.
///
/// # Safety
/// The query is live.
pub unsafe fn references_to(query: *mut Query, index: c_int) -> Vec<*mut Var> {
    struct Search {
        index: c_int,
        depth: u32,
        found: Vec<*mut Var>,
    }
    unsafe extern "C-unwind" fn visit(node: *mut Node, context: *mut c_void) -> bool {
        let search = context.cast::<Search>();
        // SAFETY: each cast follows its tag, and the context is the one passed below.
        boundary(|| unsafe {
            match node.as_ref().map(|node| node.type_) {
                Some(NodeTag::T_Var) => {
                    let column = node.cast::<Var>();
                    if ((*column).varno, (*column).varlevelsup)
                        == ((*search).index, (*search).depth)
                    {
                        (*search).found.push(column);
                    }
                }
                Some(NodeTag::T_Query) => {
                    (*search).depth += 1;
                    pg_sys::query_tree_walker(node.cast(), Some(visit), context, 0);
                    (*search).depth -= 1;
                }
                _ => _ = pg_sys::expression_tree_walker(node, Some(visit), context),
            }
            false
        })
    }
    let mut search = Search { index, depth: 0, found: Vec::new() };
    // SAFETY: the caller's promise.
    unsafe { pg_sys::query_tree_walker(query, Some(visit), (&raw mut search).cast(), 0) };
    search.found
}
