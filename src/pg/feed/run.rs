//! Running a planned statement, with each write's source started over for each row.

use super::Plan;
use crate::pg::backend::{self, Local};
use crate::pg::relation::Rel;
use crate::pg::tuple::{self, Snapshot, Tid, View};
use crate::pg::value::{ToSql, Value};
use crate::pg::{Code, Datum, Error, Oid, list, memory, query};
use pgrx::pg_sys::{self, ModifyTableState, NodeTag, PlanState, TupleTableSlot};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::ptr::null_mut;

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
