//! Applying a table's SELECT policies to a row that is not in the table.

use super::relation::Rel;
use super::tuple::Snapshot;
use super::value::Value;
use super::{Oid, catalog, compat, list, query, text};
use pgrx::pg_sys::{self, Query, RangeTblEntry};

/// As they apply to the current user.
pub struct Policies {
    query: *mut pg_sys::QueryDesc,
    _snapshot: Snapshot,
}

impl Policies {
    /// `None` if row-level security hides nothing of this table from the current user.
    pub fn of(table: Rel) -> Option<Self> {
        // SAFETY: a catalog lookup.
        if unsafe { pg_sys::check_enable_rls(table.oid(), Oid::INVALID, true) }
            != pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
        {
            return None;
        }
        let mut types = vec![pg_sys::INT4OID; table.width()];
        let columns = table.columns();
        columns.iter().for_each(|column| types[column.position] = column.declared_type);
        let values: Vec<String> = (1..=types.len()).map(|number| format!("${number}")).collect();
        // OFFSET keeps the row a subquery, so that the policies' own subqueries depend on it and run again.
        let row = text::to_server(&format!("SELECT {} OFFSET 0", values.join(", ")));
        let text =
            text::to_server(&format!("SELECT FROM ONLY {}", catalog::qualified_name(table.oid())));
        let snapshot = Snapshot::latest();
        // SAFETY: the trees are this function's own. The table gives way to the row as a view does to its query.
        unsafe {
            let select = list::nth::<Query>(pg_sys::QueryRewrite(query::analyze(text, &[])), 1);
            let (entry, row) =
                (list::nth::<RangeTblEntry>((*select).rtable, 1), query::analyze(row, &types));
            for column in &columns {
                let parameter =
                    (*list::nth::<pg_sys::TargetEntry>((*row).targetList, column.position + 1))
                        .expr
                        .cast::<pg_sys::Param>();
                ((*parameter).paramtypmod, (*parameter).paramcollid) =
                    (column.modifier, column.collation);
            }
            compat::drop_permissions(select, entry);
            let entry = &mut *entry;
            (*(*select).jointree).quals =
                pg_sys::make_ands_explicit(std::mem::take(&mut entry.securityQuals)).cast();
            (entry.rtekind, entry.subquery, entry.relid, entry.relkind, entry.rellockmode) =
                (pg_sys::RTEKind::RTE_SUBQUERY, row, Oid::INVALID, 0, 0);
            let query = query::start(
                pg_sys::pg_plan_query(select, text, 0, std::ptr::null_mut()),
                text,
                &types,
                snapshot.view(),
            );
            // Several of these are open at once, and end in any order.
            pg_sys::PopActiveSnapshot();
            Some(Self { query, _snapshot: snapshot })
        }
    }

    /// The row has the table's shape.
    pub fn show(&self, row: impl Iterator<Item = Value>) -> bool {
        // SAFETY: the query is running, and has a parameter for each column.
        unsafe {
            query::bind(self.query, 0, row);
            query::first_row(self.query, (*self.query).planstate).is_some()
        }
    }
}

impl Drop for Policies {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the query is running.
            unsafe {
                pg_sys::PushActiveSnapshot((*self.query).snapshot);
                query::finish(self.query);
            }
        }
    }
}
