//! Rewrites a query so that each row that it returns carries the addresses of the rows behind it.
//!
//! They travel as junk columns, a `tableoid` and a `ctid` for each table, through joins, views and CTEs. They stop at
//! an aggregate or a set operation. A scalar subquery and a writing CTE get columns of their own.

use crate::branch::scope::{self, Scope};
use crate::branch::storage::Storage;
use crate::pg::{Code, Error, Oid, boundary, compat, list};
use pgrx::pg_sys::{
    self, CmdType, CommonTableExpr, JoinType, Node, NodeTag, Query, RTEKind, RangeTblEntry,
    SubLinkType, TargetEntry, Var,
};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::null_mut;

const TABLE_COLUMN: &CStr = c"ramal: read table";
const ROW_COLUMN: &CStr = c"ramal: read row";
/// Postgres allows 1,664, and the planner adds some.
const MAX_COLUMNS: usize = 1550;

pub unsafe fn marks_a_row(column: &TargetEntry) -> bool {
    // SAFETY: the name is null or a C string. No user can make a column that is both junk and named.
    column.resjunk
        && !column.resname.is_null()
        && unsafe { CStr::from_ptr(column.resname) } == TABLE_COLUMN
}

/// # Safety
/// The query has been rewritten, and may be changed.
pub unsafe fn mark_rows(query: &mut Query) {
    // SAFETY: the caller's promise.
    unsafe { mark(query, &mut Vec::new()) }
}

unsafe fn is_marked(query: &Query) -> bool {
    // SAFETY: the caller passes a live query.
    unsafe { list::pointers::<TargetEntry>(query.targetList).any(|column| marks_a_row(&*column)) }
}

/// `outer` are the queries around this one, outermost first.
unsafe fn mark(query: &mut Query, outer: &mut Vec<*mut Query>) {
    // SAFETY: the caller passes a query that may be changed.
    unsafe {
        for column in sources(query, outer) {
            let name = if (*column).vartype == pg_sys::OIDOID { TABLE_COLUMN } else { ROW_COLUMN };
            let number = list::pointers::<TargetEntry>(query.targetList).len() as i16 + 1;
            query.targetList = pg_sys::lappend(
                query.targetList,
                pg_sys::makeTargetEntry(
                    column.cast(),
                    number,
                    pg_sys::pstrdup(name.as_ptr()),
                    true,
                )
                .cast(),
            );
        }
    }
}

/// The columns, in pairs, that give the rows behind each row of the query.
unsafe fn sources(query: &mut Query, outer: &mut Vec<*mut Query>) -> Vec<*mut Var> {
    let mut columns = Vec::new();
    // SAFETY: the caller passes a query that may be changed.
    unsafe {
        pg_sys::check_stack_depth();
        outer.push(query);
        for cte in list::pointers::<CommonTableExpr>(query.cteList)
            .map(|cte| &mut *(*cte).ctequery.cast::<Query>())
        {
            if cte.commandType != CmdType::CMD_SELECT {
                mark(cte, outer);
            }
        }
        let keeps_rows = query.setOperations.is_null()
            && !query.hasAggs
            && query.groupClause.is_null()
            && query.groupingSets.is_null()
            && query.havingQual.is_null();
        if keeps_rows {
            if query.hasSubLinks {
                let values = list::pointers::<RangeTblEntry>(query.rtable)
                    .map(|entry| (*entry).values_lists);
                for expressions in [query.targetList, query.returningList, query.mergeActionList]
                    .into_iter()
                    .chain(values)
                {
                    mark_subqueries(expressions.cast(), std::ptr::from_mut(outer).cast());
                }
            }
            match query.commandType {
                CmdType::CMD_INSERT => mark_source(query, outer),
                _ => walk(query, query.jointree.cast(), &mut Vec::new(), outer, &mut columns),
            }
        }
        outer.pop();
        // Rows that DISTINCT folds together are told apart only by their keys.
        if !query.distinctClause.is_null() && !query.hasDistinctOn {
            columns = columns
                .chunks(2)
                .filter(|pair| selects_key(query, &*pair[0]))
                .flatten()
                .copied()
                .collect();
            query.hasDistinctOn = !columns.is_empty();
        }
        if !columns.is_empty()
            && list::pointers::<TargetEntry>(query.targetList).len() + columns.len() > MAX_COLUMNS
        {
            refuse_width();
        }
    }
    columns
}

fn refuse_width() -> ! {
    let message = format!(
        "too_many_columns: a query whose reads are tracked can have {MAX_COLUMNS} columns, \
         counting two for each table"
    );
    Error::new(Code::LIMIT, message)
        .hint("Select fewer columns, or begin the branch with track_reads => false.")
        .raise()
}

/// The executor cannot take junk columns into an INSERT, so they end in its SELECT, which stays a plan of its own.
unsafe fn mark_source(insert: &Query, outer: &mut Vec<*mut Query>) {
    // SAFETY: each cast follows its tag.
    unsafe {
        let items: Vec<*mut Node> = list::pointers((*insert.jointree).fromlist).collect();
        let [item] = items[..] else { return };
        let index = ((*item).type_ == NodeTag::T_RangeTblRef)
            .then(|| (*item.cast::<pg_sys::RangeTblRef>()).rtindex);
        let Some(select) = index.and_then(|index| {
            (*list::nth::<RangeTblEntry>(insert.rtable, index as usize)).subquery.as_mut()
        }) else {
            return;
        };
        mark(select, outer);
        if select.limitOffset.is_null() && is_marked(select) {
            select.limitOffset =
                pg_sys::makeConst(pg_sys::INT8OID, -1, Oid::INVALID, 8, 0.into(), false, true)
                    .cast();
        }
    }
}

unsafe fn selects_key(query: &Query, source: &Var) -> bool {
    // SAFETY: the column belongs to the query, and each cast follows its tag.
    unsafe {
        let entry = &*list::nth::<RangeTblEntry>(query.rtable, source.varno as usize);
        let selected = list::pointers::<TargetEntry>(query.targetList)
            .map(|column| (*column).expr)
            .filter(|&value| (*value).type_ == NodeTag::T_Var);
        let selected: Vec<_> = selected
            .map(|value| &*value.cast::<Var>())
            .filter(|value| value.varno == source.varno && value.varlevelsup == 0)
            .collect();
        let is_selected =
            |position: &usize| selected.iter().any(|value| value.varattno as usize == position + 1);
        entry.rtekind == RTEKind::RTE_RELATION
            && Storage::key_positions(entry.relid).is_some_and(|key| key.iter().all(is_selected))
    }
}

unsafe extern "C-unwind" fn mark_subqueries(node: *mut Node, outer: *mut c_void) -> bool {
    // SAFETY: each cast follows its tag, and the context is the list that `sources` passed.
    boundary(|| unsafe {
        if node.as_ref().is_some_and(|node| node.type_ == NodeTag::T_SubLink) {
            let link = &*node.cast::<pg_sys::SubLink>();
            if [
                SubLinkType::EXPR_SUBLINK,
                SubLinkType::ARRAY_SUBLINK,
                SubLinkType::MULTIEXPR_SUBLINK,
            ]
            .contains(&link.subLinkType)
                && !is_marked(&*link.subselect.cast())
            {
                mark(&mut *link.subselect.cast(), &mut *outer.cast());
            }
        }
        pg_sys::expression_tree_walker(node, Some(mark_subqueries), outer)
    })
}

/// `nulling` are the outer joins above this part of the FROM clause that can make its columns NULL.
unsafe fn walk(
    query: &mut Query,
    node: *mut Node,
    nulling: &mut Vec<c_int>,
    outer: &mut Vec<*mut Query>,
    columns: &mut Vec<*mut Var>,
) {
    // SAFETY: each cast follows its tag.
    unsafe {
        match node.as_ref().map(|node| node.type_) {
            Some(NodeTag::T_FromExpr) => {
                list::pointers((*node.cast::<pg_sys::FromExpr>()).fromlist)
                    .for_each(|item| walk(query, item, nulling, outer, columns))
            }
            Some(NodeTag::T_JoinExpr) => {
                let join = &*node.cast::<pg_sys::JoinExpr>();
                for (side, nulled_by) in
                    [(join.larg, JoinType::JOIN_RIGHT), (join.rarg, JoinType::JOIN_LEFT)]
                {
                    let above = nulling.len();
                    nulling.extend(
                        [nulled_by, JoinType::JOIN_FULL]
                            .contains(&join.jointype)
                            .then_some(join.rtindex),
                    );
                    walk(query, side, nulling, outer, columns);
                    nulling.truncate(above);
                }
            }
            Some(NodeTag::T_RangeTblRef) => {
                let index = (*node.cast::<pg_sys::RangeTblRef>()).rtindex;
                for (number, kind) in addresses_of(query, index, outer) {
                    let column = pg_sys::makeVar(index, number, kind, -1, Oid::INVALID, 0);
                    compat::set_nulling_joins(&mut *column, nulling);
                    columns.push(column);
                }
            }
            _ => {}
        }
    }
}

/// The numbers and types of the address columns of one range table entry, which gains them if need be.
unsafe fn addresses_of(
    query: &mut Query,
    index: c_int,
    outer: &mut Vec<*mut Query>,
) -> Vec<(i16, Oid)> {
    // SAFETY: the index is within the query's range table, and a CTE is found where its reference says.
    unsafe {
        let entry = &mut *list::nth::<RangeTblEntry>(query.rtable, index as usize);
        match entry.rtekind {
            // The rows of a write's own target are fingerprinted as it writes them.
            _ if index == query.resultRelation => Vec::new(),
            RTEKind::RTE_RELATION
                if matches!(scope::of(entry.relid), Scope::Table | Scope::Partitioned) =>
            {
                vec![
                    (pg_sys::TableOidAttributeNumber as i16, pg_sys::OIDOID),
                    (pg_sys::SelfItemPointerAttributeNumber as i16, pg_sys::TIDOID),
                ]
            }
            RTEKind::RTE_SUBQUERY => extend(query, index, entry, &mut *entry.subquery, outer),
            RTEKind::RTE_FUNCTION => match super::inlining::inline(query, entry) {
                true => extend(query, index, entry, &mut *entry.subquery, outer),
                false => Vec::new(),
            },
            RTEKind::RTE_CTE if !entry.self_reference => {
                let mut above = outer[..outer.len() - entry.ctelevelsup as usize].to_vec();
                let ctes = list::pointers::<CommonTableExpr>(
                    (**above.last().expect("the query of a CTE")).cteList,
                );
                let cte = &mut *ctes
                    .into_iter()
                    .find(|&cte| libc::strcmp((*cte).ctename, entry.ctename) == 0)
                    .expect("a CTE of this name");
                let inner = &mut *cte.ctequery.cast::<Query>();
                // Other references would see the new columns too; such a CTE runs as a plan of its own.
                if inner.commandType != CmdType::CMD_SELECT || cte.cterefcount > 1 {
                    if inner.commandType == CmdType::CMD_SELECT && !is_marked(inner) {
                        mark(inner, &mut above);
                    }
                    return Vec::new();
                }
                let before = list::pointers::<Node>((*entry.eref).colnames).len();
                let added = extend(query, index, entry, inner, &mut above);
                for column in list::pointers::<TargetEntry>(inner.targetList)
                    .skip(before)
                    .take_while(|&column| !(*column).resjunk)
                {
                    let lists = [
                        (&mut cte.ctecoltypes, &mut cte.ctecoltypmods, &mut cte.ctecolcollations),
                        (&mut entry.coltypes, &mut entry.coltypmods, &mut entry.colcollations),
                    ];
                    for (types, modifiers, collations) in lists {
                        *types = pg_sys::lappend_oid(
                            pg_sys::list_copy(*types),
                            pg_sys::exprType((*column).expr.cast()),
                        );
                        *modifiers = pg_sys::lappend_int(pg_sys::list_copy(*modifiers), -1);
                        *collations =
                            pg_sys::lappend_oid(pg_sys::list_copy(*collations), Oid::INVALID);
                    }
                    cte.ctecolnames = pg_sys::lappend(
                        pg_sys::list_copy(cte.ctecolnames),
                        pg_sys::makeString((*column).resname).cast(),
                    );
                }
                added
            }
            _ => Vec::new(),
        }
    }
}

/// Has a subquery return its rows' addresses after its own columns.
unsafe fn extend(
    query: &mut Query,
    index: c_int,
    entry: *mut RangeTblEntry,
    inner: &mut Query,
    outer: &mut Vec<*mut Query>,
) -> Vec<(i16, Oid)> {
    // SAFETY: the caller passes the entry at this index and its subquery. Junk columns stay last.
    unsafe {
        let (own, junk): (Vec<_>, Vec<_>) =
            list::pointers::<TargetEntry>(inner.targetList).partition(|&column| !(*column).resjunk);
        let names = &raw mut (*(*entry).eref).colnames;
        let mut whole_rows = crate::pg::query::references_to(query, index);
        whole_rows.retain(|&reference| (*reference).varattno == 0);
        let is_repeatable = whole_rows.is_empty()
            || !inner.hasTargetSRFs && !pg_sys::contain_volatile_functions(inner.targetList.cast());
        if !is_repeatable || list::pointers::<Node>(*names).len() != own.len() {
            return Vec::new();
        }
        let addresses = sources(inner, outer);
        if addresses.is_empty() {
            return Vec::new();
        }
        compat::forget_view(query, &mut *entry);
        (*entry).functions = null_mut();
        let mut values: Vec<*mut pg_sys::Expr> =
            addresses.iter().map(|&column| column.cast()).collect();
        // A reference to the whole row must not grow, so it gets a column that holds the row as it was.
        if let Some(&first) = whole_rows.first() {
            let fields =
                list::of(own.iter().map(|&column| pg_sys::copyObjectImpl((*column).expr.cast())));
            let is_record = (*first).vartype == pg_sys::RECORDOID;
            let row = pg_sys::RowExpr {
                xpr: pg_sys::Expr { type_: NodeTag::T_RowExpr },
                args: fields,
                row_typeid: (*first).vartype,
                row_format: pg_sys::CoercionForm::COERCE_IMPLICIT_CAST,
                colnames: if is_record {
                    pg_sys::copyObjectImpl((*names).cast()).cast()
                } else {
                    null_mut()
                },
                location: -1,
            };
            values.push(crate::pg::memory::boxed(row).cast());
            whole_rows
                .iter()
                .for_each(|&reference| (*reference).varattno = (own.len() + values.len()) as i16);
        }
        let name = || pg_sys::pstrdup(c"ramal".as_ptr());
        let added: Vec<_> =
            values.iter().map(|&value| pg_sys::makeTargetEntry(value, 0, name(), false)).collect();
        *names = added.iter().fold(pg_sys::list_copy(*names), |names, _| {
            pg_sys::lappend(names, pg_sys::makeString(name()).cast())
        });
        inner.targetList = list::of(own.iter().chain(&added).chain(&junk).copied());
        list::pointers::<TargetEntry>(inner.targetList)
            .zip(1..)
            .for_each(|(column, number)| (*column).resno = number);
        addresses
            .iter()
            .zip(own.len() as i16 + 1..)
            .map(|(&column, number)| (number, (*column).vartype))
            .collect()
    }
}
