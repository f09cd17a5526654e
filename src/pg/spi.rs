//! Running SQL from Rust.

use super::value::{FromSql, ToSql, Value};
use super::{Datum, Oid, identity, memory, text};
use pgrx::pg_sys;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

thread_local! {
    static PLANS: RefCell<HashMap<&'static str, pg_sys::SPIPlanPtr>> = RefCell::default();
}

pub struct Query<'a> {
    sql: &'a str,
    /// Set for a query on ramal's own tables, whose plan is kept.
    catalog: Option<&'static str>,
    sees_latest: bool,
    kept: Option<&'a KeptPlan>,
    types: Vec<Oid>,
    values: Vec<Value>,
}

/// SQL that runs as the current user, under the transaction's snapshot.
pub fn sql(sql: &str) -> Query<'_> {
    Query {
        sql,
        catalog: None,
        sees_latest: false,
        kept: None,
        types: Vec::new(),
        values: Vec::new(),
    }
}

/// SQL on ramal's tables or the system catalogs. It runs with [`identity::as_owner`], keeps its plan, and
/// sees all that is committed, at any isolation level.
pub fn catalog(text: &'static str) -> Query<'static> {
    Query { catalog: Some(text), sees_latest: true, ..sql(text) }
}

/// Holds the plan of a query that runs many times.
#[derive(Default)]
pub struct KeptPlan(Cell<pg_sys::SPIPlanPtr>);

impl Drop for KeptPlan {
    fn drop(&mut self) {
        if !self.0.get().is_null() {
            // SAFETY: it was kept by `Query::plan`, and no query is using it.
            unsafe { pg_sys::SPI_freeplan(self.0.get()) };
        }
    }
}

thread_local! {
    static IN_CATALOG_QUERY: Cell<bool> = const { Cell::new(false) };
}

pub fn is_running_catalog_query() -> bool {
    IN_CATALOG_QUERY.get()
}

impl<'a> Query<'a> {
    /// Sees all that is committed, at any isolation level.
    pub fn latest(self) -> Self {
        Self { sees_latest: true, ..self }
    }

    pub fn keeping(self, plan: &'a KeptPlan) -> Self {
        Self { kept: Some(plan), ..self }
    }

    pub fn bind<T: ToSql>(self, value: T) -> Self {
        self.bind_as(T::TYPE, value.to_sql())
    }

    pub fn bind_as(mut self, sql_type: Oid, value: Value) -> Self {
        self.types.push(sql_type);
        self.values.push(value);
        self
    }

    /// Returns the number of rows that the last statement processed.
    pub fn run(self) -> u64 {
        self.execute(&mut |_| ())
    }

    pub fn rows<T>(self, mut read: impl FnMut(&Row) -> T) -> Vec<T> {
        let mut rows = Vec::new();
        self.execute(&mut |row| rows.push(read(row)));
        rows
    }

    pub fn first<T>(self, read: impl FnMut(&Row) -> T) -> Option<T> {
        self.rows(read).into_iter().next()
    }

    /// The first column of a query that returns one row.
    pub fn value<T: FromSql>(self) -> T {
        self.first(|row| row.get(0)).expect("a query that returns a row")
    }

    fn execute(self, visit: &mut dyn FnMut(&Row)) -> u64 {
        match self.catalog {
            Some(_) => {
                let _restore = scopeguard::guard(IN_CATALOG_QUERY.replace(true), |was| {
                    IN_CATALOG_QUERY.set(was)
                });
                identity::as_owner(|| self.execute_as_is(visit))
            }
            None => self.execute_as_is(visit),
        }
    }

    fn execute_as_is(mut self, visit: &mut dyn FnMut(&Row)) -> u64 {
        let mut datums: Vec<Datum> =
            self.values.iter().map(|value| value.unwrap_or(Datum::null())).collect();
        let nulls: Vec<c_char> = self
            .values
            .iter()
            .map(|value| if value.is_some() { b' ' } else { b'n' } as _)
            .collect();
        // SAFETY: the SPI protocol; the rows are read before the connection ends, and an abort ends it too.
        unsafe {
            let caller = pg_sys::CurrentMemoryContext;
            pg_sys::SPI_connect();
            let plan = self.plan();
            let snapshot = if self.sees_latest { pg_sys::GetLatestSnapshot() } else { null_mut() };
            let status = pg_sys::SPI_execute_snapshot(
                plan,
                datums.as_mut_ptr(),
                nulls.as_ptr(),
                snapshot,
                null_mut(),
                false,
                true,
                0,
            );
            assert!(status >= 0, "SPI failed with {status}");
            let (processed, table) = (pg_sys::SPI_processed, pg_sys::SPI_tuptable);
            if let Some(table) = table.as_ref() {
                let rows = (0..table.numvals as usize)
                    .map(|i| Row { tuple: *table.vals.add(i), shape: table.tupdesc });
                memory::within(caller, || rows.for_each(|row| visit(&row)));
            }
            pg_sys::SPI_finish();
            processed
        }
    }

    unsafe fn plan(&mut self) -> pg_sys::SPIPlanPtr {
        if let Some(plan) =
            self.catalog.and_then(|sql| PLANS.with_borrow(|plans| plans.get(sql).copied()))
        {
            return plan;
        }
        if let Some(plan) = self.kept.map(|kept| kept.0.get()).filter(|plan| !plan.is_null()) {
            return plan;
        }
        // SAFETY: the caller is connected to SPI.
        let plan = unsafe {
            pg_sys::SPI_prepare(
                text::to_server(self.sql),
                self.types.len() as c_int,
                self.types.as_mut_ptr(),
            )
        };
        if self.catalog.is_some() || self.kept.is_some() {
            // SAFETY: the plan was just made.
            unsafe { pg_sys::SPI_keepplan(plan) };
        }
        self.kept.inspect(|kept| kept.0.set(plan));
        if let Some(sql) = self.catalog {
            PLANS.with_borrow_mut(|plans| plans.insert(sql, plan));
        }
        plan
    }
}

/// A row of a result or of a catalog.
pub struct Row {
    pub(super) tuple: pg_sys::HeapTuple,
    pub(super) shape: pg_sys::TupleDesc,
}

impl Row {
    /// The column at `index`, from 0. `T` must stand for its SQL type, and be an `Option` if it can be NULL.
    pub fn get<T: FromSql>(&self, index: usize) -> T {
        let mut null = false;
        // SAFETY: the tuple is live while the row is borrowed; the query's author matches the types.
        unsafe {
            let datum =
                pg_sys::SPI_getbinval(self.tuple, self.shape, index as c_int + 1, &mut null);
            T::from_sql((!null).then_some(datum)).expect("a column that is not NULL")
        }
    }
}
