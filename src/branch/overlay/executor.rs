//! The executor's hooks: before a statement touches a table, the table is patched.
//!
//! Each hook calls the next one outside any guard, so on main a statement runs much as it would without ramal.

use super::{nodes, reads, side, steering, table};
use crate::branch::errors::{denied, not_open, unsupported};
use crate::branch::log::{Op, Part, recorder};
use crate::branch::record::{Branch, Status};
use crate::branch::scope::{self, Scope};
use crate::branch::session::{self, Side};
use crate::branch::storage::Storage;
use crate::branch::touched::{self, Touch};
use crate::branch::{claim, confinement, publication, schema};
use crate::pg::backend::{self, Local, Subtransaction};
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::View;
use crate::pg::{Oid, boundary, catalog, compat, identity, list, memory};
use pgrx::pg_sys::{
    self, CmdType, ModifyTableState, NodeTag, PlanState, PlannedStmt, QueryDesc, RangeTblEntry,
    ScanDirection,
};
use std::cell::{Cell, RefCell};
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
    all: Vec<Oid>,
    written: Vec<Oid>,
    locked: Vec<Oid>,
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
        let prepared = if only_explains { None } else { boundary(|| before_start(&mut *query)) };
        NEXT_START.get().unwrap_or(standard_ExecutorStart)(query, flags);
        if !only_explains {
            boundary(|| after_start(&mut *query, prepared));
        }
    }
}

/// Returns, unless the statement is main's own business, whether any of its tables has rows of the branch.
unsafe fn before_start(query: &mut QueryDesc) -> Option<bool> {
    // SAFETY: the caller passes a query with its plan and snapshot.
    let (plan, view) = unsafe { (&*query.plannedstmt, View::from_raw(query.snapshot)) };
    let is_quiet = side::is_idle() && !side::is_looking_at_main();
    if is_quiet && plan.resultRelations.is_null() && plan.rowMarks.is_null() {
        return None;
    }
    // SAFETY: as above.
    let relations = unsafe { Relations::of(plan) };
    relations.written.iter().copied().for_each(protect_own_table);
    if is_quiet {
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

/// `pg_write_all_data`, or a grant made by mistake, must not let anyone forge a log.
pub fn protect_own_table(relation: Oid) {
    let is_own = |schema: schema::Schema| {
        catalog::class(relation)
            .is_some_and(|class| [schema.own, schema.store].contains(&class.schema))
    };
    if !catalog::is_builtin(relation)
        && schema::find().is_some_and(is_own)
        && !identity::is_superuser(identity::current_user())
    {
        denied("only ramal writes its own tables", "Use ramal's functions.").raise();
    }
}

pub fn check_write_on_main(mut relations: impl Iterator<Item = Oid>) {
    let Some(first) = relations.next() else { return };
    side::note_write();
    let is_lasting = |relation| !matches!(scope::of(relation), Scope::Temporary | Scope::Own);
    if confinement::applies() && std::iter::once(first).chain(relations).any(is_lasting) {
        confinement::refuse("write or lock rows on main");
    }
}

pub fn check_write_in_branch(branch: &Branch, mut relations: impl Iterator<Item = Oid>) {
    side::note_write();
    if relations
        .any(|relation| !matches!(scope::of(relation), Scope::Temporary | Scope::Passthrough))
    {
        if branch.status == Status::Proposed {
            not_open(
                &branch.name,
                "is proposed, and so read-only",
                "ramal_withdraw opens it again.",
            )
            .raise();
        }
        claim::refuse_if_held(branch);
        publication::refuse_if_published();
    }
}

/// Patches the tables that have rows of the branch, and says whether there are any.
pub fn prepare_reading(branch: &Branch, relations: &[Oid]) -> bool {
    let always =
        backend::is_serializable() && !backend::in_recovery() && !backend::in_parallel_mode();
    let all_written = (relations.len() > 8).then(|| touched::written(branch.content));
    let is_written = |relation: Oid| match &all_written {
        Some(written) => {
            written.binary_search_by_key(&relation.to_u32(), |written| written.to_u32()).is_ok()
        }
        None => Storage::exists(relation) && touched::has(branch.content, relation, Touch::Written),
    };
    let mut overlaid = false;
    for &relation in relations.iter().filter(|&&relation| scope::of(relation) == Scope::Table) {
        if table::find(relation).is_some_and(table::Table::is_overlaid)
            || always
            || is_written(relation)
        {
            table::patch(relation, branch.content, false).storage();
            overlaid = true;
        }
    }
    overlaid
}

/// Lets a scan that is no part of a query see the current side's rows of a table that the caller has locked.
pub fn expose(relation: Oid) {
    if let Side::Branch(branch) = side::active() {
        prepare_reading(&branch, &[relation]);
    }
}

fn prepare_locking(branch: &Branch, relation: Oid) {
    match scope::of(relation) {
        Scope::Table => _ = table::patch(relation, branch.content, false),
        Scope::Foreign | Scope::Catalog => {
            unsupported(&format!("locking rows of {}", catalog::display_name(relation))).raise()
        }
        _ => {}
    }
}

/// For a relation that the statement has locked and is about to write.
pub fn prepare_target(relation: Oid, upserts: bool) {
    match (side::active(), scope::of(relation)) {
        (Side::Replay(Some(landed)), Scope::Table) => _ = table::patch(relation, landed, true),
        (Side::Branch(branch), Scope::Table | Scope::View) => {
            let table = table::patch(relation, branch.content, false);
            // It looks for a conflict before it writes, and must see the rows of transactions under way.
            if upserts {
                table.storage();
            }
        }
        (Side::Branch(_), Scope::Foreign | Scope::Catalog) => {
            unsupported(&format!("writing {}", catalog::display_name(relation))).raise()
        }
        _ => {}
    }
}

pub fn prepare_all_partitions(root: Oid) {
    catalog::with_descendants(root, Lock::Write)
        .into_iter()
        .for_each(|relation| prepare_target(relation, false));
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
            memory::within(state.es_query_cxt, || memory::owned(side::note_query(relations.all)));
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

/// What the log needs to know of a statement.
#[derive(Default)]
pub struct Logged {
    parts: Vec<(usize, Part)>,
    has_statement_triggers: bool,
    /// A target outside the branch, whose triggers could write inside it.
    outside_with_triggers: Option<Oid>,
}

impl Logged {
    /// `parts` is called only for a target within the branch.
    pub fn add(&mut self, node: usize, target: Oid, parts: impl FnOnce() -> Vec<Part>) {
        let triggers_of =
            |table| Open::pin(table).map(|table| table.triggers()).unwrap_or_default();
        let is_inside =
            matches!(scope::of(target), Scope::Table | Scope::Partitioned | Scope::View);
        let tables =
            if is_inside { vec![target] } else { catalog::with_descendants(target, Lock::Read) };
        let triggers: Vec<_> = tables.iter().copied().flat_map(triggers_of).collect();
        let mut users = triggers.iter().filter(|trigger| !trigger.internal);
        match scope::of(target) {
            _ if is_inside => {
                self.has_statement_triggers |= users.any(|trigger| trigger.is_per_statement());
                self.parts.extend(parts().into_iter().map(|part| (node, part)));
            }
            scope => {
                if scope == Scope::Passthrough && triggers.iter().any(|trigger| trigger.internal) {
                    tables.into_iter().for_each(scope::refuse_keys_across);
                }
                if users.clone().any(|trigger| trigger.deferrable) {
                    unsupported(&format!(
                        "writing {}, whose deferrable trigger no merge would run again,",
                        catalog::display_name(target)
                    ))
                    .raise();
                }
                self.outside_with_triggers =
                    users.next().map(|_| target).or(self.outside_with_triggers);
            }
        }
    }

    pub fn begin(self, owner: usize, branch: &Branch) {
        if let Some(target) = self.outside_with_triggers.filter(|_| !self.parts.is_empty()) {
            unsupported(&format!(
                "writing both {}, which has triggers, and a table of the branch in one statement",
                catalog::display_name(target)
            ))
            .hint("Use two statements.")
            .raise();
        }
        recorder::begin(owner, branch.content, self.parts, self.has_statement_triggers);
    }
}

unsafe fn describe(plan: *mut PlannedStmt, writer: &ModifyTableState, logged: &mut Logged) {
    // SAFETY: the caller passes an initialized node of this plan.
    unsafe {
        let node = &*writer.ps.plan.cast::<pg_sys::ModifyTable>();
        let entry = list::nth::<RangeTblEntry>((*plan).rtable, node.nominalRelation as usize);
        let (target, rights) = ((*entry).relid, &*compat::plan_permissions(plan, entry));
        let (action, ops): (&str, &[Op]) = match writer.operation {
            CmdType::CMD_INSERT
                if node.onConflictAction == pg_sys::OnConflictAction::ONCONFLICT_UPDATE =>
            {
                ("INSERT", &[Op::Insert, Op::Update])
            }
            CmdType::CMD_INSERT => ("INSERT", &[Op::Insert]),
            CmdType::CMD_UPDATE => ("UPDATE", &[Op::Update]),
            CmdType::CMD_DELETE => ("DELETE", &[Op::Delete]),
            _ => ("MERGE", &Op::ALL),
        };
        let is_possible = |op: &&Op| {
            writer.operation != CmdType::CMD_MERGE
                || writer.mt_merge_subcommands & 1 << **op as c_int != 0
        };
        let part = |&op: &Op| {
            let columns =
                [rights.insertedCols, rights.updatedCols, std::ptr::null_mut()][op as usize];
            let assigned = list::attribute_numbers(columns)
                .map(|number| catalog::column_name(target, number))
                .collect();
            let checked_as = Some(rights.checkAsUser).filter(|&role| role != Oid::INVALID);
            // MERGE reads the table, but does not apply SELECT policies to what it inserts.
            let selects = compat::requires(rights, pg_sys::ACL_SELECT)
                && (op, writer.operation) != (Op::Insert, CmdType::CMD_MERGE);
            Part {
                checked_as,
                via: view_written(plan, target),
                selects,
                ..Part::new(op, action, Some(target), assigned)
            }
        };
        logged.add(std::ptr::from_ref(writer) as usize, target, || {
            ops.iter().filter(is_possible).map(part).collect()
        });
    }
}

/// The view on which the statement's own role needed the right to write.
unsafe fn view_written(plan: *mut PlannedStmt, target: Oid) -> Option<Oid> {
    const WRITES: u32 = pg_sys::ACL_INSERT | pg_sys::ACL_UPDATE | pg_sys::ACL_DELETE;
    // SAFETY: the caller passes a live plan.
    unsafe {
        let views = list::pointers::<RangeTblEntry>((*plan).rtable).filter(|&entry| {
            (*entry).relkind as u8 == pg_sys::RELKIND_VIEW && (*entry).relid != target
        });
        let is_written = |&entry: &*mut RangeTblEntry| {
            compat::plan_permissions(plan, entry).as_ref().is_some_and(|rights| {
                compat::requires(rights, WRITES) && rights.checkAsUser == Oid::INVALID
            })
        };
        views
            .filter(is_written)
            .map(|entry| (*entry).relid)
            .find(|&view| scope::of(view) == Scope::View)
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

/// The statements that are writing, on any side. Each has a level of its own in Postgres's queue of AFTER triggers.
static WRITES: Local<RefCell<Vec<(usize, Subtransaction, bool)>>> = Local::new(Vec::new());

pub fn begin_write(owner: usize, has_triggers: bool) {
    WRITES.borrow_mut().push((owner, backend::subtransaction(), has_triggers));
}

pub fn end_write(owner: usize) {
    if WRITES.borrow_mut().pop_if(|(running, ..)| *running == owner).is_some()
        && recorder::is_running()
    {
        boundary(|| {
            reads::flush();
            recorder::end(owner);
        });
    }
}

pub fn is_inside_a_write() -> bool {
    !WRITES.borrow().is_empty()
}

pub fn is_inside_a_write_with_triggers() -> bool {
    WRITES.borrow().iter().any(|&(.., has_triggers)| has_triggers)
}

pub fn abort_from(first: Subtransaction) {
    WRITES.borrow_mut().retain(|&(_, subtransaction, _)| subtransaction < first);
}
