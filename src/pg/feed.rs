//! Running INSERT, UPDATE and DELETE as one statement, with the rows handed in one at a time.
//!
//! Each write is planned with parameters, `UPDATE t SET a = $1 WHERE ctid = $2`, so it has the real privileges,
//! policies, constraints and triggers. Then its source is run once for each row, in place of once for all.

use super::backend::{self, Local};
use super::column::Column;
use super::relation::Rel;
use super::tuple::{self, Snapshot, Tid, View};
use super::value::{ToSql, Value};
use super::{Code, Datum, Error, Oid, catalog, compat, list, memory, query, settings, text};
use pgrx::pg_sys::{self, ModifyTableState, NodeTag, PlanState, Query, TupleTableSlot};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Op {
    Insert,
    Update,
    Delete,
}

impl Op {
    pub const ALL: [Self; 3] = [Self::Insert, Self::Update, Self::Delete];

    pub fn name(self) -> &'static str {
        ["insert", "update", "delete"][self as usize]
    }

    pub fn privilege(self) -> catalog::Privilege {
        [catalog::Privilege::Insert, catalog::Privilege::Update, catalog::Privilege::Delete]
            [self as usize]
    }
}

pub struct Write {
    pub op: Op,
    pub target: Rel,
    /// Those that each row has a value for, in the table's order.
    pub columns: Vec<Column>,
    /// Of an insert's columns, those that it needs the privilege for.
    pub named: Vec<usize>,
    /// Whose privileges and policies apply, if not the current user's.
    pub checked_as: Option<Oid>,
    pub selects: bool,
}

/// Lives in the memory context that it was made in, for as long as the targets stay locked.
pub struct Plan {
    plan: *mut pg_sys::PlannedStmt,
    text: *const std::ffi::c_char,
    types: Vec<Oid>,
    /// Each write's first parameter, and its target if that is a view.
    writes: Vec<(usize, Option<Oid>)>,
}

impl Plan {
    pub fn new(writes: &[Write]) -> Self {
        let (mut types, mut firsts) = (Vec::new(), Vec::new());
        let mut statements: Vec<String> = writes
            .iter()
            .map(|write| {
                firsts.push((types.len(), write.target.is_view().then(|| write.target.oid())));
                write.sql(&mut types)
            })
            .collect();
        if statements.len() > 1 {
            let ctes: Vec<String> = statements
                .iter()
                .enumerate()
                .map(|(at, statement)| format!("w{at} AS ({statement})"))
                .collect();
            statements = vec![format!("WITH {} SELECT", ctes.join(", "))];
        }
        let text = text::to_server(&statements[0]);
        // SAFETY: the trees are this function's own, and have one query for each write.
        let plan = unsafe {
            let parsed = query::analyze(text, &types);
            own_queries(parsed)
                .into_iter()
                .zip(writes)
                .for_each(|(query, write)| write.set_rights(query));
            let rewritten = without_rules(parsed, writes);
            for ((query, write), &(first, _)) in
                own_queries(rewritten).into_iter().zip(writes).zip(&firsts)
            {
                write.keep_identities(query, first);
            }
            settings::scoped(|| {
                [
                    ("enable_seqscan", "off"),
                    ("enable_tidscan", "on"),
                    ("enable_async_append", "off"),
                    ("jit", "off"),
                ]
                .iter()
                .for_each(|(name, value)| settings::set(name, value));
                pg_sys::pg_plan_query(rewritten, text, 0, null_mut())
            })
        };
        Self { plan, text, types, writes: firsts }
    }
}

unsafe fn own_queries(query: *mut Query) -> Vec<*mut Query> {
    // SAFETY: the caller passes a live query.
    let ctes: Vec<*mut Query> = unsafe {
        list::pointers::<pg_sys::CommonTableExpr>((*query).cteList)
            .map(|cte| (*cte).ctequery.cast())
            .collect()
    };
    if ctes.is_empty() { vec![query] } else { ctes }
}

/// What a rule made of a statement has been logged already. As a replica, Postgres fires no ordinary rule.
unsafe fn without_rules(query: *mut Query, writes: &[Write]) -> *mut Query {
    let has_rules = writes.iter().any(|write| write.target.has_ordinary_rules());
    let pose = if has_rules {
        pg_sys::SESSION_REPLICATION_ROLE_REPLICA
    } else {
        pg_sys::SESSION_REPLICATION_ROLE_ORIGIN
    };
    // SAFETY: sets the variable alone, as the setting's hook would drop all cached plans.
    let original = unsafe {
        let role = &raw mut pg_sys::SessionReplicationRole;
        let _restore = scopeguard::guard(role.replace(pose as c_int), |was| *role = was);
        list::pointers::<Query>(pg_sys::QueryRewrite(query))
            .find(|&query| (*query).querySource == pg_sys::QuerySource::QSRC_ORIGINAL)
    };
    original
        .unwrap_or_else(|| Error::new(Code::UNSUPPORTED, "a rule now replaces the write").raise())
}

impl Write {
    fn sql(&self, types: &mut Vec<Oid>) -> String {
        let mut parameter = |kind| {
            types.push(kind);
            format!("${}", types.len())
        };
        let table = catalog::qualified_name(self.target.oid());
        let assignment = |column: &Column| {
            let (name, value) = (text::quote_identifier(&column.name), parameter(column.base_type));
            (
                name,
                if column.generated || column.always_identity && self.op == Op::Update {
                    "DEFAULT".to_owned()
                } else {
                    value
                },
            )
        };
        let (names, values): (Vec<String>, Vec<String>) =
            self.columns.iter().map(assignment).unzip();
        let (address, relation) = (parameter(pg_sys::TIDOID), parameter(pg_sys::OIDOID));
        let filter = if self.target.is_view() {
            String::new()
        } else {
            format!("WHERE ctid = {address} AND tableoid = {relation}")
        };
        match self.op {
            Op::Insert if names.is_empty() => format!("INSERT INTO {table} DEFAULT VALUES"),
            Op::Insert => format!(
                "INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
                names.join(", "),
                values.join(", ")
            ),
            Op::Update => format!(
                "UPDATE {table} SET ({}) = ROW({}) {filter}",
                names.join(", "),
                values.join(", ")
            ),
            Op::Delete => format!("DELETE FROM {table} {filter}"),
        }
    }

    /// It needs the rights that the logged statement needed, not those of the text above.
    unsafe fn set_rights(&self, query: *mut Query) {
        // SAFETY: the caller passes this write's query.
        unsafe {
            let rights = &mut *compat::query_permissions(
                query,
                list::nth((*query).rtable, (*query).resultRelation as usize),
            );
            rights.requiredPerms = (self.op.privilege() as u32
                | if self.selects { pg_sys::ACL_SELECT } else { 0 })
                as _;
            (rights.checkAsUser, rights.selectedCols) =
                (self.checked_as.unwrap_or(Oid::INVALID), null_mut());
            let member = |set, &position: &usize| {
                pg_sys::bms_add_member(
                    set,
                    position as c_int + 1 - pg_sys::FirstLowInvalidHeapAttributeNumber,
                )
            };
            rights.insertedCols =
                self.named.iter().filter(|_| self.op == Op::Insert).fold(null_mut(), member);
        }
    }

    /// SQL can set such a column only to a new default, but the row is to keep the value that it drew.
    unsafe fn keep_identities(&self, query: *mut Query, first: usize) {
        for (at, column) in self
            .columns
            .iter()
            .enumerate()
            .filter(|(_, column)| column.always_identity && self.op == Op::Update)
        {
            let parameter = pg_sys::Param {
                xpr: pg_sys::Expr { type_: NodeTag::T_Param },
                paramkind: pg_sys::ParamKind::PARAM_EXTERN,
                paramid: (first + at + 1) as c_int,
                paramtype: column.base_type,
                paramtypmod: -1,
                paramcollid: Oid::INVALID,
                location: -1,
            };
            // SAFETY: the caller passes this write's query.
            unsafe {
                let assignments = list::pointers::<pg_sys::TargetEntry>((*query).targetList);
                assignments
                    .filter(|&entry| (*entry).resno as usize == column.position + 1)
                    .for_each(|entry| (*entry).expr = memory::boxed(parameter).cast());
            }
        }
    }
}

/// The row that an update or a delete is about.
pub enum Subject<'a> {
    None,
    At(Oid, Tid),
    OfView(&'a [Value]),
}

/// A statement that has started. It must be finished, or its transaction rolled back.
pub struct Run {
    query: *mut pg_sys::QueryDesc,
    snapshot: Snapshot,
    nodes: Vec<Node>,
}

struct Node {
    writer: *mut ModifyTableState,
    first_parameter: usize,
    source: *mut PlanState,
    /// The scan of each table, where the source is one for each partition.
    scans: FxHashMap<Oid, *mut PlanState>,
    view_slot: *mut TupleTableSlot,
}

/// The row that the running write gets next, and then no other.
static NEXT_ROW: Local<Cell<*mut TupleTableSlot>> = Local::cell(null_mut());

unsafe extern "C-unwind" fn hand_over(_: *mut PlanState) -> *mut TupleTableSlot {
    NEXT_ROW.replace(null_mut())
}

impl Run {
    pub fn start(plan: &Plan) -> Self {
        let snapshot = Snapshot::next_statement();
        // SAFETY: the plan is live, and has one node for each write, in their order.
        unsafe {
            let query = query::start(plan.plan, plan.text, &plan.types, snapshot.view());
            let all = list::pointers::<PlanState>((*(*query).estate).es_subplanstates)
                .chain([(*query).planstate]);
            let writers = all.filter(|&node| {
                node.as_ref().is_some_and(|node| node.type_ == NodeTag::T_ModifyTableState)
            });
            let nodes = writers
                .zip(&plan.writes)
                .map(|(writer, &(first, view))| Node::new(writer.cast(), first, view))
                .collect();
            let run = Self { query, snapshot, nodes };
            // Their BEFORE STATEMENT triggers come before any row.
            (0..run.nodes.len()).for_each(|write| run.write(write, null_mut()));
            run
        }
    }

    /// What the statement sees.
    pub fn view(&self) -> View {
        self.snapshot.view()
    }

    /// Whether it can fire no trigger and meets no policy, so that a later statement may as well be part of it.
    pub fn is_plain(&self) -> bool {
        // SAFETY: the executor is live.
        self.nodes.iter().all(|node| unsafe {
            let target = Rel::from_raw((*(*node.writer).rootResultRelInfo).ri_RelationDesc);
            !target.has_triggers()
                && !target.has_row_security()
                && !target.has_descendants()
                && !target.is_partitioned()
        })
    }

    /// Goes on as the next statement, which sees what this one wrote.
    pub fn next_command(&self) {
        backend::next_command();
        // SAFETY: the executor is live, and its snapshot is this statement's own copy.
        unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            ((*(*self.query).estate).es_output_cid, (*self.view().raw()).curcid) =
                (command, command);
        }
    }

    /// False if the row is not there, or a policy hides it.
    pub fn feed(
        &self,
        write: usize,
        values: impl Iterator<Item = Value>,
        subject: Subject,
    ) -> bool {
        let node = &self.nodes[write];
        // SAFETY: the executor is live; the parameters are the write's, and outlive the row.
        unsafe {
            let (address, relation) = match subject {
                Subject::At(relation, tid) => {
                    (Some(memory::boxed(pg_sys::ItemPointerData::from(tid)).into()), Some(relation))
                }
                Subject::OfView(old) => {
                    self.write(write, node.view_row(values, old));
                    return true;
                }
                Subject::None => (None, None),
            };
            query::bind(
                self.query,
                node.first_parameter,
                values.chain([address, relation.to_sql()]),
            );
            let source = relation
                .and_then(|relation| node.scans.get(&relation))
                .copied()
                .unwrap_or(node.source);
            let row = query::first_row(self.query, source);
            row.inspect(|&row| self.write(write, row)).is_some()
        }
    }

    /// The node takes the row, and then finds its source at an end. It queues its AFTER STATEMENT triggers each
    /// time, but each time cancels those of the time before.
    unsafe fn write(&self, write: usize, row: *mut TupleTableSlot) {
        let writer = self.nodes[write].writer;
        // SAFETY: the caller passes null or a row of this write's source.
        unsafe {
            memory::within((*(*self.query).estate).es_query_cxt, || {
                NEXT_ROW.set(row);
                (*writer).mt_done = false;
                pg_sys::ExecProcNode(writer.cast());
            });
        }
    }

    pub fn finish(self) {
        // SAFETY: the executor is live, and is not used again.
        unsafe {
            (0..self.nodes.len()).rev().for_each(|write| self.write(write, null_mut()));
            query::finish(self.query);
        }
    }
}

impl Node {
    unsafe fn new(
        writer: *mut ModifyTableState,
        first_parameter: usize,
        view: Option<Oid>,
    ) -> Self {
        // SAFETY: the caller passes an initialized node, and each cast follows its tag.
        unsafe {
            let source = (*writer).ps.lefttree;
            if view.is_some_and(|view| view != (*(*(*writer).resultRelInfo).ri_RelationDesc).rd_id)
            {
                Error::new(Code::UNSUPPORTED, "the view has lost its INSTEAD OF trigger").raise();
            }
            // The write calls this. `ExecProcNodeReal`, which other hooks may have wrapped, gives the rows.
            (*source).ExecProcNode = Some(hand_over);
            let mut scans = FxHashMap::default();
            if (*source).type_ == NodeTag::T_AppendState {
                let append = &*source.cast::<pg_sys::AppendState>();
                let children = (0..append.as_nplans as usize).map(|at| *append.appendplans.add(at));
                let is_scan = |&child: &*mut PlanState| (*child).type_ == NodeTag::T_TidScanState;
                scans.extend(children.filter(is_scan).map(|child| {
                    ((*(*child.cast::<pg_sys::ScanState>()).ss_currentRelation).rd_id, child)
                }));
            }
            let view_slot = view.map_or(null_mut(), |_| {
                memory::within((*(*source).state).es_query_cxt, || {
                    pg_sys::ExecInitExtraTupleSlot(
                        (*source).state,
                        pg_sys::ExecGetResultType(source),
                        &pg_sys::TTSOpsVirtual,
                    )
                })
            });
            Self { writer, first_parameter, source, scans, view_slot }
        }
    }

    /// A view's source gives the new values and then the whole old row.
    unsafe fn view_row(
        &self,
        values: impl Iterator<Item = Value>,
        old: &[Value],
    ) -> *mut TupleTableSlot {
        // SAFETY: the slot has the source's row type, whose width is checked.
        unsafe {
            let (slot, target) =
                (&mut *pg_sys::ExecClearTuple(self.view_slot), &*(*self.writer).resultRelInfo);
            let view = Rel::from_raw(target.ri_RelationDesc);
            let mut row: Vec<Value> = values.collect();
            row.resize((*slot.tts_tupleDescriptor).natts as usize, None);
            row[target.ri_RowIdAttNo as usize - 1] =
                Some(pg_sys::heap_copy_tuple_as_datum(tuple::form(view, old), view.shape()));
            for (at, value) in row.into_iter().enumerate() {
                (*slot.tts_values.add(at), *slot.tts_isnull.add(at)) =
                    (value.unwrap_or(Datum::null()), value.is_none());
            }
            pg_sys::ExecStoreVirtualTuple(slot)
        }
    }
}
