//! Rust values as arguments and results of SQL.

use super::{Datum, Oid, text};
use pgrx::pg_sys;
use std::ffi::c_int;
use std::time::Duration;

/// A column's value; `None` is NULL. One that is passed by reference lives in a memory context.
pub type Value = Option<Datum>;

/// As Postgres takes them: the datums, and which are NULL.
pub fn split(values: impl IntoIterator<Item = Value>) -> (Vec<Datum>, Vec<bool>) {
    values.into_iter().map(|value| (value.unwrap_or(Datum::null()), value.is_none())).unzip()
}

pub trait ToSql {
    const TYPE: Oid;
    fn to_sql(&self) -> Value;
}

pub trait FromSql: Sized {
    /// # Safety
    /// `datum` is a live value of the SQL type that `Self` stands for.
    unsafe fn from_datum(datum: Datum) -> Self;

    /// # Safety
    /// As for `from_datum`. Returns `None` for a NULL that `Self` cannot hold.
    unsafe fn from_sql(value: Value) -> Option<Self> {
        // SAFETY: the caller's promise.
        value.map(|datum| unsafe { Self::from_datum(datum) })
    }
}

macro_rules! by_value {
    ($($rust:ty = $sql:ident, $read:expr;)*) => {$(
        impl ToSql for $rust {
            const TYPE: Oid = pg_sys::$sql;
            fn to_sql(&self) -> Value {
                Some(Datum::from(*self))
            }
        }
        impl FromSql for $rust {
            unsafe fn from_datum(datum: Datum) -> Self {
                $read(datum.value())
            }
        }
    )*};
}

by_value! {
    bool = BOOLOID, |bits| bits as u8 != 0;
    i16 = INT2OID, |bits| bits as i16;
    i32 = INT4OID, |bits| bits as i32;
    i64 = INT8OID, |bits| bits as i64;
    Oid = OIDOID, |bits| Oid::from(bits as u32);
}

/// Microseconds since 2000, as a `timestamptz`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn now() -> Self {
        // SAFETY: reads the clock.
        Self(unsafe { pg_sys::GetCurrentTimestamp() })
    }
}

impl ToSql for Timestamp {
    const TYPE: Oid = pg_sys::TIMESTAMPTZOID;
    fn to_sql(&self) -> Value {
        self.0.to_sql()
    }
}

impl FromSql for Timestamp {
    unsafe fn from_datum(datum: Datum) -> Self {
        Self(datum.value() as i64)
    }
}

/// From an `interval`, with months of 30 days. A negative one is zero.
impl FromSql for Duration {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: the caller's promise.
        let interval = unsafe { *datum.cast_mut_ptr::<pg_sys::Interval>() };
        let days = i128::from(interval.month) * 30 + i128::from(interval.day);
        Self::from_micros(
            (days * 86_400_000_000 + i128::from(interval.time)).clamp(0, i64::MAX.into()) as u64,
        )
    }
}

/// A relation as an element of a `regclass[]`, which a dump writes by name.
#[derive(Clone, Copy)]
pub struct Regclass(pub Oid);

impl ToSql for Regclass {
    const TYPE: Oid = pg_sys::REGCLASSOID;
    fn to_sql(&self) -> Value {
        self.0.to_sql()
    }
}

/// Any type, left as it is.
impl FromSql for Datum {
    unsafe fn from_datum(datum: Datum) -> Self {
        datum
    }
}

impl ToSql for str {
    const TYPE: Oid = pg_sys::TEXTOID;
    fn to_sql(&self) -> Value {
        // SAFETY: `to_server` returns a C string.
        Some(unsafe { pg_sys::cstring_to_text(text::to_server(self)) }.into())
    }
}

impl ToSql for String {
    const TYPE: Oid = pg_sys::TEXTOID;
    fn to_sql(&self) -> Value {
        self.as_str().to_sql()
    }
}

/// From `text`. Cast a `name` in SQL first, or read it as a [`Name`].
impl FromSql for String {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: the caller's promise.
        text::decode(unsafe { varlena_bytes(datum) })
    }
}

pub struct Name(pub String);

impl FromSql for Name {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: a name is a C string.
        Self(unsafe { text::from_server(datum.cast_mut_ptr()) })
    }
}

/// The text of a `jsonb`. Unlike a parsed value, it keeps every digit of a number.
pub struct Jsonb(pub String);

impl ToSql for Jsonb {
    const TYPE: Oid = pg_sys::JSONBOID;
    fn to_sql(&self) -> Value {
        // SAFETY: an input function takes a C string.
        Some(unsafe {
            pg_sys::OidInputFunctionCall(
                pg_sys::F_JSONB_IN.into(),
                text::to_server(&self.0),
                Oid::INVALID,
                -1,
            )
        })
    }
}

impl FromSql for Jsonb {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe {
            text::from_server(pg_sys::OidOutputFunctionCall(pg_sys::F_JSONB_OUT.into(), datum))
        })
    }
}

impl<T: ToSql + ?Sized> ToSql for &T {
    const TYPE: Oid = T::TYPE;
    fn to_sql(&self) -> Value {
        T::to_sql(self)
    }
}

impl<T: ToSql> ToSql for Option<T> {
    const TYPE: Oid = T::TYPE;
    fn to_sql(&self) -> Value {
        self.as_ref().and_then(T::to_sql)
    }
}

impl<T: FromSql> FromSql for Option<T> {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: the caller's promise.
        Some(unsafe { T::from_datum(datum) })
    }

    unsafe fn from_sql(value: Value) -> Option<Self> {
        // SAFETY: the caller's promise.
        Some(unsafe { T::from_sql(value) })
    }
}

macro_rules! arrays {
    ($($element:ty = $sql:ident, $length:expr, $align:expr;)*) => {$(
        impl ToSql for [$element] {
            const TYPE: Oid = pg_sys::$sql;
            fn to_sql(&self) -> Value {
                let mut items: Vec<Datum> = self.iter().filter_map(ToSql::to_sql).collect();
                let (items, count) = (items.as_mut_ptr(), items.len() as c_int);
                let (kind, by_value) = (<$element>::TYPE, $length > 0);
                // SAFETY: the length and alignment are those of the element type.
                let array = unsafe {
                    pg_sys::construct_array(items, count, kind, $length, by_value, $align as _)
                };
                Some(array.into())
            }
        }
        impl ToSql for Vec<$element> {
            const TYPE: Oid = pg_sys::$sql;
            fn to_sql(&self) -> Value {
                self.as_slice().to_sql()
            }
        }
    )*};
}

arrays! {
    String = TEXTARRAYOID, -1, b'i';
    Regclass = REGCLASSARRAYOID, 4, b'i';
    Oid = OIDARRAYOID, 4, b'i';
    i64 = INT8ARRAYOID, 8, b'd';
}

/// From an array. NULL elements that `T` cannot hold are left out.
impl<T: FromSql> FromSql for Vec<T> {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: the caller's promise, and the element type describes itself.
        unsafe {
            let array = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
            let (mut length, mut by_value, mut align) = (0, false, 0);
            pg_sys::get_typlenbyvalalign((*array).elemtype, &mut length, &mut by_value, &mut align);
            let (mut items, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
            let element = (*array).elemtype;
            pg_sys::deconstruct_array(
                array,
                element,
                length.into(),
                by_value,
                align,
                &mut items,
                &mut nulls,
                &mut count,
            );
            (0..count as usize)
                .filter_map(|i| T::from_sql((!*nulls.add(i)).then(|| *items.add(i))))
                .collect()
        }
    }
}

/// # Safety
/// `datum` is a live value of variable length; the bytes live as long as it or the current memory context.
pub unsafe fn varlena_bytes<'a>(datum: Datum) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { pgrx::varlena_to_byte_slice(pg_sys::pg_detoast_datum_packed(datum.cast_mut_ptr())) }
}
