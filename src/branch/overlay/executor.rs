//! The executor's hooks: before a statement touches a table, the table is patched.
//!
//! Each hook calls the next one outside any guard, so on main a statement runs much as it would without ramal.

use super::describe::{Logged, describe};
use super::prepare::{
    check_write_in_branch, check_write_on_main, prepare_all_partitions, prepare_locking,
    prepare_reading, prepare_target, protect_own_table,
};
use super::side::Oids;
use super::writing::{begin_write, end_write};
use super::{nodes, reads, side, steering, table};
use crate::branch::errors::unsupported;
use crate::branch::log::recorder;
use crate::branch::record::{Branch, Status};
use crate::branch::scope::{self, Scope};
use crate::branch::session::{self, Side};
use crate::pg::backend::{self, Local};
use crate::pg::tuple::View;
use crate::pg::{Oid, boundary, catalog, compat, list, memory};
use pgrx::pg_sys::{
    self, CmdType, ModifyTableState, NodeTag, PlanState, PlannedStmt, QueryDesc, RangeTblEntry,
    ScanDirection,
};
use std::cell::Cell;
use std::ffi::{c_int, c_void};

unsafe extern "C-unwind" {
    fn standard_ExecutorStart(query: *mut QueryDesc, flags: c_int);
    #[cfg(not(feature = "pg18"))]
    fn standard_ExecutorRun(
        query: *mut QueryDesc,
        direction: ScanDirection::Type,
        count: u64,
        once: bool,
    );
    #[cfg(feature = "pg18")]
    fn standard_ExecutorRun(query: *mut QueryDesc, direction: ScanDirection::Type, count: u64);
    fn standard_ExecutorFinish(query: *mut QueryDesc);
}

static NEXT_START: Local<Cell<pg_sys::ExecutorStart_hook_type>> = Local::cell(None);
static NEXT_RUN: Local<Cell<pg_sys::ExecutorRun_hook_type>> = Local::cell(None);
static NEXT_FINISH: Local<Cell<pg_sys::ExecutorFinish_hook_type>> = Local::cell(None);

pub fn install() {
    // SAFETY: the library is being preloaded, so no query is running.
    unsafe {
        NEXT_START.set((&raw mut pg_sys::ExecutorStart_hook).replace(Some(start)));
        NEXT_RUN.set((&raw mut pg_sys::ExecutorRun_hook).replace(Some(run)));
        NEXT_FINISH.set((&raw mut pg_sys::ExecutorFinish_hook).replace(Some(finish)));
    }
}

/// The relations of a statement, less the system catalogs that it only reads.
#[derive(Default)]
struct Relations {
    all: Oids,
    written: Oids,
    locked: Oids,
}

impl Relations {
    unsafe fn of(plan: &PlannedStmt) -> Self {
        // SAFETY: the caller passes a live plan, whose indexes are within its range table.
        unsafe {
            let relation = |index: usize| (*list::nth::<RangeTblEntry>(plan.rtable, index)).relid;
            let entries = list::pointers::<RangeTblEntry>(plan.rtable)
                .filter(|&entry| (*entry).rtekind == pg_sys::RTEKind::RTE_RELATION);
            let locks = list::pointers::<pg_sys::PlanRowMark>(plan.rowMarks)
                .filter(|&mark| (*mark).strength != pg_sys::LockClauseStrength::LCS_NONE);
            Self {
                all: entries
                    .map(|entry| (*entry).relid)
                    .filter(|&relation| !catalog::is_builtin(relation))
                    .collect(),
                written: list::integers(plan.resultRelations)
                    .map(|index| relation(index as usize))
                    .collect(),
                locked: locks.map(|mark| relation((*mark).rti as usize)).collect(),
            }
        }
    }

    fn changes(&self) -> impl Iterator<Item = Oid> {
        self.written.iter().chain(&self.locked).copied()
    }
}

unsafe extern "C-unwind" fn start(query: *mut QueryDesc, flags: c_int) {
    let only_explains = flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as c_int != 0;
    // SAFETY: Postgres passes a query that is about to start, and `after_start` gets it once it has.
    unsafe {
        let prepared = if only_explains || is_a_read_on_main(&*(*query).plannedstmt) {
            None
        } else {
            boundary(|| before_start(&mut *query))
        };
        NEXT_START.get().unwrap_or(standard_ExecutorStart)(query, flags);
        if !only_explains {
            boundary(|| after_start(&mut *query, prepared));
        }
    }
}

#[inline]
fn is_quiet() -> bool {
    side::is_idle() && !side::is_looking_at_main()
}

fn is_a_read_on_main(plan: &PlannedStmt) -> bool {
    is_quiet() && plan.resultRelations.is_null() && plan.rowMarks.is_null()
}

/// Returns, unless the statement is main's own business, whether any of its tables has rows of the branch.
unsafe fn before_start(query: &mut QueryDesc) -> Option<bool> {
    // SAFETY: the caller passes a query with its plan and snapshot.
    let (plan, view) = unsafe { (&*query.plannedstmt, View::from_raw(query.snapshot)) };
    // SAFETY: as above.
    let relations = unsafe { Relations::of(plan) };
    relations.written.iter().copied().for_each(protect_own_table);
    if is_quiet() {
        check_write_on_main(relations.changes());
        return None;
    }
    let is_users = |relation: Oid| scope::of(relation) != Scope::Own;
    if !relations.changes().any(is_users)
        && !relations.all.iter().any(|&relation| scope::of(relation).differs_by_branch())
    {
        return None;
    }
    // A parallel worker would go by the setting alone.
    if side::is_looking_at_main() || session::forced().is_some() {
        // SAFETY: as above.
        unsafe { run_alone(query) };
    }
    if side::is_looking_at_main() {
        if relations.changes().next().is_some() {
            unsupported("writing from a policy or an index function").raise();
        }
        return None;
    }
    let branch = match side::sync(Some(view)) {
        Side::Branch(branch) => branch,
        side => {
            check_write_on_main(relations.changes());
            relations.written.iter().for_each(|&relation| prepare_target(relation, false));
            return matches!(side, Side::Replay(Some(_))).then_some(false);
        }
    };
    backend::accept_changes();
    let overlaid = prepare_reading(&branch, &relations.all);
    if relations.changes().next().is_some() {
        check_write_in_branch(&branch, relations.changes());
        relations.written.iter().for_each(|&relation| prepare_target(relation, false));
        relations.locked.iter().for_each(|&relation| prepare_locking(&branch, relation));
    }
    if overlaid {
        compat::forbid_prefetch();
        // SAFETY: as above.
        unsafe { run_alone(query) };
    }
    Some(overlaid)
}

/// Has a parallel plan run in this process only. The plan may be a cached one, so the query gets a copy.
unsafe fn run_alone(query: &mut QueryDesc) {
    // SAFETY: the caller passes a query that has not started, made in the current memory context.
    if unsafe { (*query.plannedstmt).parallelModeNeeded } {
        // SAFETY: as above.
        query.plannedstmt = memory::boxed(PlannedStmt {
            parallelModeNeeded: false,
            ..unsafe { *query.plannedstmt }
        });
    }
}

pub fn is_upsert(writer: &ModifyTableState) -> bool {
    // SAFETY: a ModifyTable's state has its plan.
    unsafe {
        (*writer.ps.plan.cast::<pg_sys::ModifyTable>()).onConflictAction
            != pg_sys::OnConflictAction::ONCONFLICT_NONE
    }
}

unsafe fn after_start(query: &mut QueryDesc, prepared: Option<bool>) {
    // SAFETY: the caller passes a query that has started; what is kept here lives in its memory context.
    unsafe {
        let (plan, state) = (&*query.plannedstmt, &*query.estate);
        let relations = Relations::of(plan);
        if relations
            .written
            .iter()
            .any(|&relation| !steering::is_replaying() || scope::of(relation) != Scope::Own)
        {
            if !crate::pg::query::is_starting(query) {
                steering::refuse_repeated_write();
            }
            let mut targets =
                list::pointers::<pg_sys::ResultRelInfo>(state.es_opened_result_relations);
            begin_write(
                std::ptr::from_mut(query) as usize,
                targets.any(|target| !(*target).ri_TrigDesc.is_null()),
            );
        }
        if !relations.all.is_empty() {
            let scrolls = state.es_top_eflags & pg_sys::EXEC_FLAG_BACKWARD as c_int != 0;
            let open = side::note_query(relations.all, scrolls);
            memory::within(state.es_query_cxt, || memory::owned(open));
        }
        let Some(overlaid) = prepared else { return };
        let top = Some(query.planstate).filter(|&top| (*top).type_ == NodeTag::T_ModifyTableState);
        let writers: Vec<*mut ModifyTableState> = top
            .into_iter()
            .chain(list::pointers(state.es_auxmodifytables).rev())
            .map(|node| node.cast())
            .collect();
        writers.iter().for_each(|&writer| prepare_routing(&mut *writer));
        let Side::Branch(branch) = side::active() else { return };
        if overlaid || !writers.is_empty() || !relations.locked.is_empty() {
            fetch_every_block(query.planstate, std::ptr::null_mut());
        }
        if tracks_reads(&branch) {
            let sources = writers.iter().map(|&writer| source_of(&*writer));
            let subplans = list::pointers::<PlanState>(state.es_subplanstates);
            [query.planstate]
                .into_iter()
                .chain(subplans)
                .chain(sources)
                .for_each(|node| reads::watch(node));
        }
        if !writers.is_empty() {
            let mut logged = Logged::default();
            for &writer in &writers {
                describe(query.plannedstmt, &*writer, &mut logged);
                if writers.len() > 1 {
                    nodes::watch(writer.cast()).writes = true;
                }
            }
            logged.begin(std::ptr::from_mut(query) as usize, &branch);
        }
    }
}

/// The node whose rows a write is made from. For an INSERT that is its SELECT.
unsafe fn source_of(writer: &ModifyTableState) -> *mut PlanState {
    // SAFETY: the caller passes an initialized node, and the cast follows its tag.
    unsafe {
        let mut below =
            std::iter::successors(writer.ps.lefttree.as_mut(), |node| node.lefttree.as_mut());
        let select = below
            .find(|node| node.type_ == NodeTag::T_SubqueryScanState)
            .filter(|_| writer.operation == CmdType::CMD_INSERT);
        select.map_or(writer.ps.lefttree, |scan| {
            (*std::ptr::from_mut(scan).cast::<pg_sys::SubqueryScanState>()).subplan
        })
    }
}

pub fn tracks_reads(branch: &Branch) -> bool {
    branch.track_reads
        && branch.status == Status::Open
        && !recorder::would_be_nested()
        && !backend::in_recovery()
        && !backend::is_parallel_worker()
}

unsafe extern "C-unwind" fn fetch_every_block(node: *mut PlanState, _: *mut c_void) -> bool {
    // SAFETY: the cast follows the tag, and the walker passes live nodes.
    boundary(|| unsafe {
        if (*node).type_ == NodeTag::T_BitmapHeapScanState {
            compat::fetch_every_block(&mut *node.cast());
        }
        pg_sys::planstate_tree_walker(node, Some(fetch_every_block), std::ptr::null_mut())
    })
}

/// Sees to the tables that a write can reach without their being in its plan.
unsafe fn prepare_routing(writer: &mut ModifyTableState) {
    // SAFETY: the caller passes an initialized node.
    unsafe {
        let (root, plan) = (
            &*(*writer.rootResultRelInfo).ri_RelationDesc,
            &*writer.ps.plan.cast::<pg_sys::ModifyTable>(),
        );
        if (*root.rd_rel).relkind as u8 != pg_sys::RELKIND_PARTITIONED_TABLE {
            return prepare_target(root.rd_id, is_upsert(writer));
        }
        let has_before_trigger = |at| {
            (*writer.resultRelInfo.add(at))
                .ri_TrigDesc
                .as_ref()
                .is_some_and(|triggers| triggers.trig_update_before_row)
        };
        match writer.operation {
            CmdType::CMD_INSERT => nodes::watch(writer.ps.lefttree).routes_for = writer,
            CmdType::CMD_DELETE => {}
            CmdType::CMD_UPDATE
                if !plan.partColsUpdated
                    && !(0..writer.mt_nrels as usize).any(has_before_trigger) => {}
            _ => prepare_all_partitions(root.rd_id),
        }
    }
}

unsafe extern "C-unwind" fn run(
    query: *mut QueryDesc,
    direction: ScanDirection::Type,
    count: u64,
    #[cfg(not(feature = "pg18"))] once: bool,
) {
    let is_idle = side::is_idle();
    if !is_idle {
        boundary(table::revalidate);
    }
    // SAFETY: passes on what Postgres passed.
    unsafe {
        NEXT_RUN.get().unwrap_or(standard_ExecutorRun)(
            query,
            direction,
            count,
            #[cfg(not(feature = "pg18"))]
            once,
        );
    }
    if !is_idle {
        boundary(reads::flush);
    }
}

unsafe extern "C-unwind" fn finish(query: *mut QueryDesc) {
    if recorder::is_running() {
        boundary(|| recorder::rows_done(query as usize));
    }
    // SAFETY: passes on what Postgres passed.
    unsafe { NEXT_FINISH.get().unwrap_or(standard_ExecutorFinish)(query) };
    end_write(query as usize);
}
