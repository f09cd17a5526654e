//! Values as JSON text that `jsonb` accepts, without running any code of a user's.
//!
//! `to_json` would call a cast that a type's owner can define at any time. So it sees only Postgres's own types.

use super::value::{Jsonb, ToSql, Value, varlena_bytes};
use super::{Datum, Oid, catalog, column::Column, compat, list, memory, subtransaction, text};
use pgrx::pg_sys;

pub fn string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// # Safety
/// The value is live, and of this type, which is no domain.
pub unsafe fn of(kind: Oid, value: Value) -> String {
    let Some(datum) = value else { return "null".to_owned() };
    // SAFETY: the caller's promise; each arm reads the datum as its type.
    unsafe {
        match kind {
            pg_sys::INT2OID | pg_sys::INT4OID | pg_sys::INT8OID => {
                (datum.value() as i64).to_string()
            }
            pg_sys::TEXTOID | pg_sys::VARCHAROID => string(&text::decode(varlena_bytes(datum))),
            pg_sys::JSONOID => {
                let json = Jsonb(text::decode(varlena_bytes(datum)));
                if subtransaction(|| json.to_sql()).is_ok() { json.0 } else { string(&json.0) }
            }
            _ if catalog::is_builtin(kind) && kind != pg_sys::JSONARRAYOID => builtin(kind, datum),
            _ if pg_sys::type_is_array(kind) => array(datum),
            _ if pg_sys::type_is_rowtype(kind) => record(kind, datum),
            _ => string(&output(kind, datum)),
        }
    }
}

/// # Safety
/// The datum is live, and of this type.
pub unsafe fn output(kind: Oid, datum: Datum) -> String {
    let (mut function, mut variable_length) = (Oid::INVALID, false);
    // SAFETY: the type's own output function takes the datum.
    unsafe {
        pg_sys::getTypeOutputInfo(kind, &mut function, &mut variable_length);
        text::from_server(pg_sys::OidOutputFunctionCall(function, datum))
    }
}

unsafe fn builtin(kind: Oid, datum: Datum) -> String {
    // SAFETY: `to_json` learns its argument's type from the call's expression.
    unsafe {
        let (function, form) =
            (pg_sys::F_TO_JSON.into(), pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
        let (info, arguments) = (
            memory::boxed(pg_sys::FmgrInfo::default()),
            list::of([pg_sys::makeNullConst(kind, -1, Oid::INVALID)]),
        );
        pg_sys::fmgr_info(function, info);
        (*info).fn_expr = pg_sys::makeFuncExpr(
            function,
            pg_sys::JSONOID,
            arguments,
            Oid::INVALID,
            Oid::INVALID,
            form,
        )
        .cast();
        text::decode(varlena_bytes(pg_sys::FunctionCall1Coll(info, Oid::INVALID, datum)))
    }
}

unsafe fn array(datum: Datum) -> String {
    // SAFETY: the caller passes an array, whose dimensions follow its header.
    unsafe {
        let array = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
        let (kind, lengths) = (
            pg_sys::getBaseType((*array).elemtype),
            std::slice::from_raw_parts(array.add(1).cast::<i32>(), (*array).ndim as usize),
        );
        let elements = <Vec<Value> as super::value::FromSql>::from_datum(array.into());
        let nest = |items: Vec<String>, &length: &i32| {
            items.chunks(length as usize).map(|row| format!("[{}]", row.join(","))).collect()
        };
        let items = elements.into_iter().map(|element| of(kind, element)).collect();
        lengths.iter().rev().fold(items, nest).pop().unwrap_or_else(|| "[]".to_owned())
    }
}

unsafe fn record(kind: Oid, datum: Datum) -> String {
    // SAFETY: the caller passes a row of this type.
    unsafe {
        pg_sys::check_stack_depth();
        let (shape, header) = (
            pg_sys::lookup_rowtype_tupdesc_copy(kind, -1),
            pg_sys::pg_detoast_datum(datum.cast_mut_ptr()),
        );
        let columns = (0..(*shape).natts as usize)
            .filter_map(|position| Column::of(&*compat::attribute(shape, position)));
        let member = |column: Column| {
            let mut null = false;
            let field =
                pg_sys::GetAttributeByNum(header.cast(), column.position as i16 + 1, &mut null);
            format!("{}:{}", string(&column.name), of(column.base_type, (!null).then_some(field)))
        };
        format!("{{{}}}", columns.map(member).collect::<Vec<_>>().join(","))
    }
}
