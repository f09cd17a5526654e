//! Applying a table's SELECT policies to a row that is not in the table.

use super::relation::Rel;
use super::tuple::{Slot, Snapshot};
use super::value::{ToSql, Value};
use super::{Oid, catalog, compat, identity, list, query, text};
use pgrx::pg_sys::{self, Query, RangeTblEntry, TargetEntry};

/// By their numbers, from -1 down. All are NULL here but the last, `tableoid`.
const SYSTEM_COLUMNS: [Oid; 6] = [
    pg_sys::TIDOID,
    pg_sys::XIDOID,
    pg_sys::CIDOID,
    pg_sys::XIDOID,
    pg_sys::CIDOID,
    pg_sys::OIDOID,
];

/// As they apply to the current user, who did not choose to run them: they can leave nothing in the session.
pub struct Policies {
    query: *mut pg_sys::QueryDesc,
    _snapshot: Snapshot,
}

impl Policies {
    pub fn apply_to(table: Rel) -> bool {
        // SAFETY: a catalog lookup.
        let verdict = unsafe { pg_sys::check_enable_rls(table.oid(), Oid::INVALID, true) };
        verdict == pg_sys::CheckEnableRlsResult::RLS_ENABLED as i32
    }

    /// `None` if row-level security hides nothing of this table from the current user.
    pub fn of(table: Rel) -> Option<Self> {
        // SAFETY: the table is open.
        Self::apply_to(table).then(|| identity::restricted(|| unsafe { Self::plan(table) }))
    }

    /// The table gives way to one row of parameters, as a view does to its query.
    unsafe fn plan(table: Rel) -> Self {
        let text = text::to_server(&format!(
            "SELECT true FROM ONLY {}",
            catalog::qualified_name(table.oid())
        ));
        let (columns, mut types) = (table.columns(), vec![pg_sys::INT4OID; table.width()]);
        columns.iter().for_each(|column| types[column.position] = column.declared_type);
        let snapshot = Snapshot::latest();
        // SAFETY: the trees are this function's own.
        unsafe {
            let select = list::nth::<Query>(pg_sys::QueryRewrite(query::analyze(text, &[])), 1);
            let entry = list::nth::<RangeTblEntry>((*select).rtable, 1);
            // As a result, not a filter: a filter's subqueries could become joins,
            // which keep the first row's hash table.
            let verdict = pg_sys::make_ands_explicit(std::mem::take(&mut (*entry).securityQuals));
            (*list::nth::<TargetEntry>((*select).targetList, 1)).expr = verdict;
            for reference in query::references_to(select, 1)
                .into_iter()
                .filter(|&reference| (*reference).varattno < 0)
            {
                (*reference).varattno = table.width() as i16 - (*reference).varattno;
                types.extend(SYSTEM_COLUMNS.iter().skip(types.len() - table.width()));
            }
            let values: Vec<String> =
                (1..=types.len()).map(|number| format!("${number}")).collect();
            // OFFSET keeps the row a subquery, so that the policies' own subqueries depend on it and run again.
            let row = query::analyze(
                text::to_server(&format!("SELECT {} OFFSET 0", values.join(", "))),
                &types,
            );
            for column in &columns {
                let parameter = (*list::nth::<TargetEntry>((*row).targetList, column.position + 1))
                    .expr
                    .cast::<pg_sys::Param>();
                ((*parameter).paramtypmod, (*parameter).paramcollid) =
                    (column.modifier, column.collation);
            }
            compat::drop_permissions(select, entry);
            let entry = &mut *entry;
            let system_names = values[table.width()..]
                .iter()
                .map(|name| pg_sys::makeString(text::to_server(name)));
            (*entry.eref).colnames =
                pg_sys::list_concat((*entry.eref).colnames, list::of(system_names));
            (entry.rtekind, entry.subquery) = (pg_sys::RTEKind::RTE_SUBQUERY, row);
            (entry.relid, entry.relkind, entry.rellockmode) = (Oid::INVALID, 0, 0);
            let query = query::start(
                pg_sys::pg_plan_query(select, text, 0, std::ptr::null_mut()),
                text,
                &types,
                snapshot.view(),
            );
            // Several of these are open at once, and end in any order.
            pg_sys::PopActiveSnapshot();
            query::bind(query, table.width(), [None; 5].into_iter().chain([table.oid().to_sql()]));
            Self { query, _snapshot: snapshot }
        }
    }

    /// The row has the table's shape.
    pub fn show(&self, row: impl Iterator<Item = Value>) -> bool {
        // SAFETY: the query is running, has a parameter for each column, and returns one boolean.
        identity::restricted(|| unsafe {
            query::bind(self.query, 0, row);
            query::first_row(self.query, (*self.query).planstate)
                .and_then(|verdict| Slot::from_raw(verdict).read(0))
                == Some(true)
        })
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
