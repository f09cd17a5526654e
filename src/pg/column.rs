//! A table's column, and its values: comparing them and showing them.

use super::value::{Value, varlena_bytes};
use super::{Datum, Oid, json, text};
use pgrx::pg_sys;
use std::ffi::CStr;

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// From 0, counting dropped columns.
    pub position: usize,
    pub declared_type: Oid,
    /// The declared type, less its domains.
    pub base_type: Oid,
    pub modifier: i32,
    pub collation: Oid,
    pub not_null: bool,
    pub generated: bool,
    pub always_identity: bool,
    length: i16,
    by_value: bool,
}

impl Column {
    pub(super) fn of(attribute: &pg_sys::FormData_pg_attribute) -> Option<Self> {
        (!attribute.attisdropped).then(|| Self {
            name: text::name(&attribute.attname),
            position: attribute.attnum as usize - 1,
            declared_type: attribute.atttypid,
            // SAFETY: a catalog lookup.
            base_type: unsafe { pg_sys::getBaseType(attribute.atttypid) },
            modifier: attribute.atttypmod,
            collation: attribute.attcollation,
            not_null: attribute.attnotnull,
            generated: attribute.attgenerated != 0,
            always_identity: attribute.attidentity as u8 == pg_sys::ATTRIBUTE_IDENTITY_ALWAYS,
            length: attribute.attlen,
            by_value: attribute.attbyval,
        })
    }

    /// The value's own bytes, however it is stored.
    pub fn bytes<'a>(&self, datum: &'a Datum) -> &'a [u8] {
        // SAFETY: a datum of this column has this length and form.
        unsafe {
            match self.length {
                _ if self.by_value => {
                    let skip =
                        if cfg!(target_endian = "big") { 8 - self.length as usize } else { 0 };
                    std::slice::from_raw_parts(
                        std::ptr::from_ref(datum).cast::<u8>().add(skip),
                        self.length as usize,
                    )
                }
                -1 => varlena_bytes(*datum),
                -2 => CStr::from_ptr(datum.cast_mut_ptr()).to_bytes(),
                length => std::slice::from_raw_parts(datum.cast_mut_ptr(), length as usize),
            }
        }
    }

    pub fn same_bytes(&self, a: Value, b: Value) -> bool {
        match (a, b) {
            (Some(a), Some(b)) => {
                a == b || self.same_pointer(a, b) || self.bytes(&a) == self.bytes(&b)
            }
            _ => a.is_none() && b.is_none(),
        }
    }

    fn same_pointer(&self, a: Datum, b: Datum) -> bool {
        // SAFETY: a pointer into a TOAST table is as long as its header says.
        let pointer = |datum: Datum| unsafe {
            std::slice::from_raw_parts(
                datum.cast_mut_ptr::<u8>(),
                pgrx::varsize_any(datum.cast_mut_ptr()),
            )
        };
        self.is_out_of_line(Some(a)) && self.is_out_of_line(Some(b)) && pointer(a) == pointer(b)
    }

    /// Whether two values are equal, as a key, exactly when their bytes are.
    pub fn equals_by_bytes(&self) -> bool {
        match self.base_type {
            // SAFETY: a catalog lookup.
            pg_sys::TEXTOID | pg_sys::VARCHAROID => unsafe {
                pg_sys::get_collation_isdeterministic(self.collation)
            },
            pg_sys::FLOAT4OID | pg_sys::FLOAT8OID => false,
            pg_sys::UUIDOID | pg_sys::BYTEAOID => true,
            // SAFETY: a catalog lookup.
            other => {
                self.by_value
                    && (super::catalog::is_builtin(other) || unsafe { pg_sys::type_is_enum(other) })
            }
        }
    }

    /// Whether the value is compressed or out of line, so that reading it allocates.
    pub fn is_packed(&self, datum: Datum) -> bool {
        // SAFETY: a value of variable length starts with its header.
        self.is_out_of_line(Some(datum))
            || self.length == -1
                && unsafe {
                    pgrx::varatt_is_4b(datum.cast_mut_ptr())
                        && !pgrx::varatt_is_4b_u(datum.cast_mut_ptr())
                }
    }

    pub fn renamed(&self, name: String) -> Self {
        Self { name, ..self.clone() }
    }

    pub fn is_by_value(&self) -> bool {
        self.by_value
    }

    /// The same for values that are equal as keys. Zero for a type that has no hash function.
    pub fn hash(&self, datum: Datum) -> u32 {
        // SAFETY: the type cache's entry lives as long as the backend.
        unsafe {
            let function = &raw mut (*pg_sys::lookup_type_cache(
                self.base_type,
                pg_sys::TYPECACHE_HASH_PROC_FINFO as i32,
            ))
            .hash_proc_finfo;
            if (*function).fn_oid == Oid::INVALID {
                0
            } else {
                pg_sys::FunctionCall1Coll(function, self.collation, datum).value() as u32
            }
        }
    }

    /// Also true where only the storage differs, as that of a nested value can after a restore.
    pub fn same_value(&self, a: Value, b: Value) -> bool {
        let may_nest = self.length == -1
            && ![pg_sys::TEXTOID, pg_sys::VARCHAROID, pg_sys::BYTEAOID].contains(&self.base_type);
        self.same_bytes(a, b)
            || may_nest && a.zip(b).is_some_and(|(a, b)| self.exact_text(a) == self.exact_text(b))
    }

    fn exact_text(&self, datum: Datum) -> String {
        // SAFETY: sets a variable of the backend, so that no digit of a float is lost; it has no hooks.
        unsafe {
            let digits = (&raw mut pg_sys::extra_float_digits).replace(1);
            let text = json::output(self.base_type, datum);
            pg_sys::extra_float_digits = digits;
            text
        }
    }

    /// Whether the value lies in a TOAST table.
    pub fn is_out_of_line(&self, value: Value) -> bool {
        // SAFETY: a value of variable length starts with its header.
        self.length == -1
            && value.is_some_and(|datum| unsafe { pgrx::varatt_is_1b_e(datum.cast_mut_ptr()) })
    }

    pub fn json(&self, value: Value) -> String {
        // SAFETY: a value of this column has its type.
        unsafe { json::of(self.base_type, value) }
    }

    pub fn text(&self, datum: Datum) -> String {
        // SAFETY: a value of this column has its type.
        unsafe { json::output(self.base_type, datum) }
    }

    pub fn is_timestamp(&self) -> bool {
        [pg_sys::TIMESTAMPOID, pg_sys::TIMESTAMPTZOID].contains(&self.base_type)
    }

    /// The type and collation to declare for a column that can hold any value of this one.
    pub fn storage_type(&self) -> String {
        let flags = (pg_sys::FORMAT_TYPE_TYPEMOD_GIVEN | pg_sys::FORMAT_TYPE_FORCE_QUALIFY) as u16;
        // SAFETY: catalog lookups that return C strings.
        unsafe {
            let name = text::from_server(pg_sys::format_type_extended(self.base_type, -1, flags));
            match self.collation {
                Oid::INVALID => name,
                collation => format!(
                    "{name} COLLATE {}",
                    text::from_server(pg_sys::generate_collation_name(collation))
                ),
            }
        }
    }
}
