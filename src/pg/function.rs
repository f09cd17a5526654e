//! SQL-callable functions: their arguments and results.

use super::value::{FromSql, ToSql, Value, split};
use super::{Code, Datum, Error, Oid, text};
use pgrx::pg_sys;

/// Exports functions for `CREATE FUNCTION … LANGUAGE c`. Each body takes a [`Call`] and returns a [`Value`].
macro_rules! sql_functions {
    ($($(#[$meta:meta])* fn $name:ident($call:pat_param) $body:block)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        extern "C-unwind" fn $name(info: pgrx::pg_sys::FunctionCallInfo) -> $crate::pg::Datum {
            $crate::pg::function::Call::run(info, |$call| $body)
        }

        const _: () = {
            #[unsafe(export_name = concat!("pg_finfo_", stringify!($name)))]
            extern "C" fn version() -> &'static pgrx::pg_sys::Pg_finfo_record {
                &pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
            }
        };
    )*};
}
pub(crate) use sql_functions;

pub struct Call(pg_sys::FunctionCallInfo);

impl Call {
    #[doc(hidden)]
    pub fn run(info: pg_sys::FunctionCallInfo, body: impl FnOnce(&Call) -> Value) -> Datum {
        let result = super::boundary(|| body(&Call(info)));
        // SAFETY: Postgres passed `info` to the running function.
        unsafe { (*info).isnull = result.is_none() };
        result.unwrap_or(Datum::null())
    }

    /// The argument at `index`, from 0. A NULL is refused unless `T` is an `Option`.
    pub fn argument<T: FromSql>(&self, index: usize) -> T {
        // SAFETY: the index is checked, and the function's declaration gives the type.
        let value = unsafe {
            let argument = (*self.0).args.as_slice((*self.0).nargs as usize)[index];
            T::from_sql((!argument.isnull).then_some(argument.value))
        };
        value.unwrap_or_else(|| {
            // SAFETY: the running function exists.
            let function = unsafe { text::from_server(pg_sys::get_func_name(self.function())) };
            Error::new(
                Code::BAD_ARGUMENT,
                format!("bad_argument: argument {} of {function} is NULL", index + 1),
            )
            .hint("Pass a value, or leave an optional argument out.")
            .raise()
        })
    }

    pub fn function(&self) -> Oid {
        // SAFETY: a call through SQL has its lookup info.
        unsafe { (*(*self.0).flinfo).fn_oid }
    }

    /// For a function with the arguments of `pg_notify`.
    pub fn forward_to_pg_notify(&self) {
        // SAFETY: the function's declaration gives the arguments.
        unsafe { pg_sys::pg_notify(self.0) };
    }

    pub fn raw(&self) -> pg_sys::FunctionCallInfo {
        self.0
    }

    /// Returns a set: `fill` passes each row to its argument. A large set spills to disk.
    pub fn rows(&self, fill: impl FnOnce(&mut dyn FnMut(&[Value]))) -> Value {
        // SAFETY: Postgres sets the store up, or raises if the caller cannot take a set.
        unsafe {
            pg_sys::InitMaterializedSRF(self.0, pg_sys::MAT_SRF_USE_EXPECTED_DESC);
            let set = &*(*self.0).resultinfo.cast::<pg_sys::ReturnSetInfo>();
            fill(&mut |values| {
                assert_eq!(values.len(), (*set.setDesc).natts as usize);
                let (mut datums, mut nulls) = split(values.iter().copied());
                pg_sys::tuplestore_putvalues(
                    set.setResult,
                    set.setDesc,
                    datums.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                );
            });
        }
        None
    }

    /// Returns one row, from a function with several OUT parameters.
    pub fn record(&self, values: &[Value]) -> Value {
        let mut shape = std::ptr::null_mut();
        let (mut datums, mut nulls) = split(values.iter().copied());
        // SAFETY: the declaration gives the row type, whose width is checked.
        unsafe {
            pg_sys::get_call_result_type(self.0, std::ptr::null_mut(), &mut shape);
            assert_eq!(values.len(), (*shape).natts as usize);
            let tuple = pg_sys::heap_form_tuple(
                pg_sys::BlessTupleDesc(shape),
                datums.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
            Some(pg_sys::HeapTupleHeaderGetDatum((*tuple).t_data))
        }
    }
}

/// The result of a function that returns `void`.
pub fn void() -> Value {
    0.to_sql()
}
