//! The planner's hooks: plans for a branch track reads, send no notifications, and reckon with the branch's rows.

use super::{inlining, side, tid, tracking};
use crate::branch::record::Branch;
use crate::branch::session::{self, Side};
use crate::branch::storage::{Storage, Store};
use crate::branch::touched;
use crate::branch::{schema, scope};
use crate::pg::backend::Local;
use crate::pg::relation::Lock;
use crate::pg::{Oid, boundary, list, spi};
use pgrx::pg_sys::{self, Node, NodeTag, ParamListInfo, PlannedStmt, Query};
use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::rc::Rc;

unsafe extern "C-unwind" {
    fn standard_planner(
        query: *mut Query,
        text: *const c_char,
        options: c_int,
        parameters: ParamListInfo,
    ) -> *mut PlannedStmt;
}

static NEXT_PLANNER: Local<Cell<pg_sys::planner_hook_type>> = Local::cell(None);
static NEXT_RELATION_INFO: Local<Cell<pg_sys::get_relation_info_hook_type>> = Local::cell(None);
static NEXT_NEEDS_HOOK: Local<Cell<pg_sys::needs_fmgr_hook_type>> = Local::cell(None);

pub fn install() {
    // SAFETY: the library is being preloaded, so no query is running.
    unsafe {
        NEXT_PLANNER.set((&raw mut pg_sys::planner_hook).replace(Some(plan)));
        NEXT_RELATION_INFO.set((&raw mut pg_sys::get_relation_info_hook).replace(Some(size_up)));
        NEXT_NEEDS_HOOK.set((&raw mut pg_sys::needs_fmgr_hook).replace(Some(must_not_be_inlined)));
    }
}

unsafe extern "C-unwind" fn plan(
    query: *mut Query,
    text: *const c_char,
    options: c_int,
    parameters: ParamListInfo,
) -> *mut PlannedStmt {
    // SAFETY: Postgres passes a query that the planner may change.
    unsafe {
        let inlined =
            session::in_branch().then(|| boundary(|| inlining::collecting(|| adapt(query))));
        if inlined.is_none() && !spi::is_running_catalog_query() {
            session::note_plan_for_main();
        }
        let plan = NEXT_PLANNER.get().unwrap_or(standard_planner)(query, text, options, parameters);
        if let Some(inlined) = inlined.and_then(|inlined| inlined.as_ref()) {
            boundary(|| inlining::add_dependencies(&mut *plan, inlined));
        }
        plan
    }
}

/// The branch that the session will be admitted to, if it is.
fn intended_branch() -> Option<Rc<Branch>> {
    match session::forced() {
        Some(Side::Branch(branch)) => Some(branch),
        Some(_) => None,
        None => Branch::named(&session::selected()?),
    }
}

unsafe fn adapt(query: *mut Query) {
    let Some(mut schema) = schema::find() else { return };
    // SAFETY: the caller passes a query that may be changed.
    unsafe {
        replace_notify(query.cast(), (&raw mut schema.notify).cast());
        if intended_branch().is_none_or(|branch| branch.track_reads) {
            tracking::mark_rows(&mut *query);
        } else {
            session::note_plan_for_main();
        }
    }
}

unsafe extern "C-unwind" fn replace_notify(node: *mut Node, replacement: *mut c_void) -> bool {
    // SAFETY: each cast follows its tag, and the context is the OID that `adapt` passed.
    boundary(|| unsafe {
        match node.as_ref().map(|node| node.type_) {
            None => return false,
            Some(NodeTag::T_Query) => {
                return pg_sys::query_tree_walker(
                    node.cast(),
                    Some(replace_notify),
                    replacement,
                    0,
                );
            }
            Some(NodeTag::T_FuncExpr) => {
                let function = &mut (*node.cast::<pg_sys::FuncExpr>()).funcid;
                if function.to_u32() == pg_sys::F_PG_NOTIFY {
                    *function = *replacement.cast();
                }
            }
            _ => {}
        }
        pg_sys::expression_tree_walker(node, Some(replace_notify), replacement)
    })
}

/// Inlining comes after `replace_notify`. Only a function that returns void can be a bare call of `pg_notify`.
unsafe extern "C-unwind" fn must_not_be_inlined(function: Oid) -> bool {
    // SAFETY: catalog lookups for a function that Postgres is about to use.
    unsafe {
        NEXT_NEEDS_HOOK.get().is_some_and(|next| next(function))
            || session::in_branch()
                && boundary(|| pg_sys::get_func_rettype(function) == pg_sys::VOIDOID)
    }
}

unsafe extern "C-unwind" fn size_up(
    root: *mut pg_sys::PlannerInfo,
    relation: Oid,
    is_parent: bool,
    info: *mut pg_sys::RelOptInfo,
) {
    // SAFETY: Postgres passes the estimate that it has just made for a locked relation.
    unsafe {
        NEXT_RELATION_INFO.get().inspect(|next| next(root, relation, is_parent, info));
        if is_parent || !session::in_branch() || side::is_looking_at_main() {
            return;
        }
        boundary(|| {
            if scope::of(relation) == scope::Scope::Table {
                tid::refuse_if_too_large(relation, (*info).pages);
                add_branch_rows(relation, &mut *info);
            }
        });
    }
}

/// A table that is tiny on main would be scanned whole for each of the many rows that a branch has put into it.
fn add_branch_rows(table: Oid, info: &mut pg_sys::RelOptInfo) {
    const ROWS_PER_PAGE: f64 = 50.0;
    let is_written = |branch: Rc<Branch>| touched::is_written(branch.content, table);
    if !Storage::exists(table) || !intended_branch().is_some_and(is_written) {
        return;
    }
    let pages = Storage::find(table, Lock::None)
        .map_or(0, |storage| storage.heap(Store::Twin).table.blocks());
    // The twin is shared, and much of it replaces rows of main's: it matters only where it is the larger.
    if pages > info.pages {
        (info.pages, info.tuples) = (pages, info.tuples.max(f64::from(pages) * ROWS_PER_PAGE));
        // SAFETY: the list holds the planner's own descriptions of the table's indexes.
        unsafe {
            list::pointers::<pg_sys::IndexOptInfo>(info.indexlist)
                .filter(|&index| (*index).indpred.is_null())
                .for_each(|index| (*index).tuples = info.tuples);
        }
    }
    info.allvisfrac = 0.0;
}
