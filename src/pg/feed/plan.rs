//! Planning the writes as one statement with parameters.

use super::Op;
use crate::pg::column::Column;
use crate::pg::relation::Rel;
use crate::pg::{Code, Error, Oid, catalog, compat, list, memory, query, settings, text};
use pgrx::pg_sys::{self, NodeTag, Query};
use std::ffi::c_int;
use std::ptr::null_mut;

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
    pub(super) plan: *mut pg_sys::PlannedStmt,
    pub(super) text: *const std::ffi::c_char,
    pub(super) types: Vec<Oid>,
    /// Each write's first parameter, and its target if that is a view.
    pub(super) writes: Vec<(usize, Option<Oid>)>,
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
