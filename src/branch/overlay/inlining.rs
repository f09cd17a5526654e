//! Inlines a set-returning SQL function ahead of the planner, so that `tracking` can see the tables behind it.

use crate::pg::backend::Local;
use crate::pg::{list, memory};
use pgrx::pg_sys::{self, NodeTag, PlannedStmt, PlannerGlobal, PlannerInfo, Query, RangeTblEntry};
use std::cell::Cell;
use std::ptr::null_mut;

/// Collects what the plan that is being made has come to depend on.
static DEPENDENCIES: Local<Cell<*mut PlannerGlobal>> = Local::cell(null_mut());

/// Returns what [`add_dependencies`] needs, for the functions that `rewrite` inlined.
pub fn collecting(rewrite: impl FnOnce()) -> *mut PlannerGlobal {
    let _restore =
        scopeguard::guard(DEPENDENCIES.replace(null_mut()), |outer| DEPENDENCIES.set(outer));
    rewrite();
    DEPENDENCIES.get()
}

/// Does what the planner would, and says whether the entry is a subquery now.
///
/// # Safety
/// The entry is a function of the query, which may be changed; [`collecting`] is running.
pub unsafe fn inline(query: &mut Query, entry: &mut RangeTblEntry) -> bool {
    if DEPENDENCIES.get().is_null() {
        DEPENDENCIES.set(memory::boxed(PlannerGlobal {
            type_: NodeTag::T_PlannerGlobal,
            ..Default::default()
        }));
    }
    let mut planner = PlannerInfo {
        type_: NodeTag::T_PlannerInfo,
        parse: query,
        glob: DEPENDENCIES.get(),
        ..Default::default()
    };
    // SAFETY: the caller's promise. The planner's state is only written to.
    unsafe {
        let is_users = |call: *mut pg_sys::RangeTblFunction| {
            let call = (*call).funcexpr;
            (*call).type_ == NodeTag::T_FuncExpr
                && !crate::pg::catalog::is_builtin((*call.cast::<pg_sys::FuncExpr>()).funcid)
        };
        if !list::pointers(entry.functions).all(is_users)
            || pg_sys::checkExprHasSubLink(entry.functions.cast())
        {
            return false;
        }
        let mut simplified = RangeTblEntry {
            functions: pg_sys::eval_const_expressions(&mut planner, entry.functions.cast()).cast(),
            ..*entry
        };
        let body = pg_sys::inline_set_returning_function(&mut planner, &mut simplified);
        if !body.is_null() {
            *entry = RangeTblEntry {
                rtekind: pg_sys::RTEKind::RTE_SUBQUERY,
                subquery: body,
                ..simplified
            };
        }
        !body.is_null()
    }
}

/// # Safety
/// The plan is that of the query for which [`collecting`] returned `collected`.
pub unsafe fn add_dependencies(plan: &mut PlannedStmt, collected: &PlannerGlobal) {
    plan.dependsOnRole |= collected.dependsOnRole;
    // SAFETY: both lists are in the planner's memory context.
    plan.invalItems = unsafe { pg_sys::list_concat(plan.invalItems, collected.invalItems) };
}
