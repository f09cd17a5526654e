//! One Postgres value as the JSON that ArcadeDB stores exactly.

use crate::mirror::model::{Form, Property, Scalar};
use crate::pg::memory::Scratch;
use crate::pg::value::varlena_bytes;
use crate::pg::{Datum, Oid, memory, text};
use base64::prelude::{BASE64_STANDARD, Engine};
use pgrx::pg_sys;
use std::collections::HashMap;
use std::ffi::CStr;
use std::io::Write;
use std::ops::RangeInclusive;

/// What output functions depend on. Whoever encodes sets these first.
pub const TEXT_SETTINGS: [(&str, &str); 8] = [
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("quote_all_identifiers", "off"),
    ("search_path", "pg_catalog, pg_temp"),
];

const MICROSECONDS_A_DAY: i64 = 86_400_000_000;
/// The years 1 to 9999, in days since 2000.
const DAYS: RangeInclusive<i64> = -730_119..=2_921_939;

pub enum Fit {
    Whole,
    /// Stored, but no index finds it, so it cannot be a key.
    Unequal,
    /// Written as null, as its type cannot hold it.
    Overflow,
}

pub struct Values {
    /// By type; in `memory`.
    output_functions: HashMap<u32, *mut pg_sys::FmgrInfo, fnv::FnvBuildHasher>,
    memory: Scratch,
    is_utf8: bool,
}

impl Values {
    pub fn new() -> Self {
        // SAFETY: reads the process's state.
        let encoding = unsafe { pg_sys::GetDatabaseEncoding() } as u32;
        let is_utf8 = [pg_sys::pg_enc::PG_UTF8, pg_sys::pg_enc::PG_SQL_ASCII].contains(&encoding);
        Self { output_functions: HashMap::default(), memory: Scratch::new(), is_utf8 }
    }

    pub fn write_null(cell: &mut Vec<u8>, fit: Fit) -> Fit {
        cell.extend_from_slice(b"null");
        fit
    }

    /// # Safety
    /// `datum` is a value of the property's SQL type; the same holds for the private functions below.
    pub unsafe fn write(&mut self, property: &Property, datum: Datum, cell: &mut Vec<u8>) -> Fit {
        let (scalar, sql_type) = (property.scalar, property.sql_type);
        // SAFETY: the caller's promise.
        unsafe {
            match property.form {
                Form::Native => return self.native(scalar, sql_type, datum, cell),
                Form::List => return self.list(scalar, datum, cell),
                Form::Vector => cell.extend_from_slice(self.text(scalar, sql_type, datum)),
                Form::Text | Form::Overflow(_) => self.string_of(scalar, sql_type, datum, cell),
                form => {
                    let text = self.text(scalar, sql_type, datum);
                    self.string(canonical(form, scalar, text), cell);
                }
            }
        }
        Fit::Whole
    }

    unsafe fn native(
        &mut self,
        scalar: Scalar,
        sql_type: u32,
        datum: Datum,
        cell: &mut Vec<u8>,
    ) -> Fit {
        let bits = datum.value() as i64;
        let mut integer =
            |number: i64| cell.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        // SAFETY: the caller's promise.
        unsafe {
            match scalar {
                Scalar::Int2 => integer((bits as i16).into()),
                Scalar::Int4 => integer((bits as i32).into()),
                Scalar::Int8 => integer(bits),
                Scalar::Boolean => {
                    cell.extend_from_slice(if bits as u8 != 0 { b"true" } else { b"false" })
                }
                // Widened first: Java reads a double and narrows it, which could round the short form twice.
                Scalar::Float4 => return float(f32::from_bits(bits as u32).into(), cell),
                Scalar::Float8 => return float(f64::from_bits(bits as u64), cell),
                Scalar::Date => return instant((bits as i32).into(), None, cell),
                Scalar::Timestamp => {
                    return instant(
                        bits.div_euclid(MICROSECONDS_A_DAY),
                        Some(bits.rem_euclid(MICROSECONDS_A_DAY)),
                        cell,
                    );
                }
                Scalar::Numeric => match self.text(scalar, sql_type, datum) {
                    digits @ [.., b'0'..=b'9'] => {
                        [b"\"", digits, b"\""].iter().for_each(|part| cell.extend_from_slice(part))
                    }
                    _ => return Self::write_null(cell, Fit::Overflow),
                },
                Scalar::Bytea => {
                    _ = write!(
                        cell,
                        r#"{{"$bytes":"{}"}}"#,
                        BASE64_STANDARD.encode(varlena_bytes(datum))
                    )
                }
                Scalar::Text | Scalar::Other => self.string_of(scalar, sql_type, datum, cell),
            }
        }
        Fit::Whole
    }

    /// Nested lists. An element that has no native form is its text.
    unsafe fn list(&mut self, scalar: Scalar, datum: Datum, cell: &mut Vec<u8>) -> Fit {
        // SAFETY: the caller's promise; an array's dimensions and then its lower bounds follow its header.
        unsafe {
            let array = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
            let (depth, element) = ((*array).ndim as usize, (*array).elemtype);
            let (dimensions, bounds) =
                std::slice::from_raw_parts(array.add(1).cast::<i32>(), 2 * depth).split_at(depth);
            if bounds.iter().any(|&bound| bound != 1) {
                return Self::write_null(cell, Fit::Overflow);
            }
            let items = pg_sys::array_create_iterator(array, 0, std::ptr::null_mut());
            nest(dimensions, cell, &mut |cell| {
                let (mut item, mut is_null, start) = (Datum::null(), false, cell.len());
                pg_sys::array_iterate(items, &mut item, &mut is_null);
                if is_null {
                    Self::write_null(cell, Fit::Whole);
                } else if scalar == Scalar::Float4
                    && f32::from_bits(item.value() as u32).is_normal()
                {
                    // A list has no declared type that would narrow it again.
                    _ = serde_json::to_writer(cell, &f32::from_bits(item.value() as u32));
                } else if let Fit::Overflow = self.native(scalar, element.to_u32(), item, cell) {
                    cell.truncate(start);
                    self.string_of(scalar, element.to_u32(), item, cell);
                }
            });
        }
        Fit::Whole
    }

    /// In the server's encoding, and in the current memory context.
    unsafe fn text<'a>(&mut self, scalar: Scalar, sql_type: u32, datum: Datum) -> &'a [u8] {
        // SAFETY: the caller's promise; the function's data lives as long as `self`.
        unsafe {
            if scalar == Scalar::Text {
                return varlena_bytes(datum);
            }
            let function = *self.output_functions.entry(sql_type).or_insert_with(|| {
                let (mut id, mut is_varlena) = (Oid::INVALID, false);
                pg_sys::getTypeOutputInfo(sql_type.into(), &mut id, &mut is_varlena);
                self.memory.keep(|| {
                    let function = memory::boxed(pg_sys::FmgrInfo::default());
                    pg_sys::fmgr_info(id, function);
                    function
                })
            });
            CStr::from_ptr(pg_sys::OutputFunctionCall(function, datum)).to_bytes()
        }
    }

    unsafe fn string_of(
        &mut self,
        scalar: Scalar,
        sql_type: u32,
        datum: Datum,
        cell: &mut Vec<u8>,
    ) {
        // SAFETY: the caller's promise.
        let text = unsafe { self.text(scalar, sql_type, datum) };
        self.string(text, cell);
    }

    fn string(&self, bytes: &[u8], cell: &mut Vec<u8>) {
        _ = match str::from_utf8(bytes) {
            _ if !self.is_utf8 => serde_json::to_writer(cell, &text::decode(bytes)),
            Ok(text) => serde_json::to_writer(cell, text),
            // SQL_ASCII holds any bytes. Replacing them all by one character would make two keys one.
            Err(_) => {
                let chunks = bytes
                    .utf8_chunks()
                    .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()));
                serde_json::to_writer(cell, &chunks.collect::<String>())
            }
        };
    }
}

fn nest(dimensions: &[i32], cell: &mut Vec<u8>, element: &mut dyn FnMut(&mut Vec<u8>)) {
    cell.push(b'[');
    for index in 0..dimensions.first().copied().unwrap_or(0) {
        if index > 0 {
            cell.push(b',');
        }
        if dimensions.len() == 1 { element(cell) } else { nest(&dimensions[1..], cell, element) }
    }
    cell.push(b']');
}

fn float(number: f64, cell: &mut Vec<u8>) -> Fit {
    match number {
        _ if number.is_nan() => cell.extend_from_slice(b"\"NaN\""),
        f64::INFINITY => cell.extend_from_slice(b"\"Infinity\""),
        f64::NEG_INFINITY => cell.extend_from_slice(b"\"-Infinity\""),
        0.0 if number.is_sign_negative() => cell.extend_from_slice(b"\"-0\""),
        _ => _ = serde_json::to_writer(cell, &number),
    }
    if number.is_finite() { Fit::Whole } else { Fit::Unequal }
}

/// ISO 8601, from days since 2000 and microseconds since midnight.
fn instant(days: i64, time: Option<i64>, cell: &mut Vec<u8>) -> Fit {
    if !DAYS.contains(&days) {
        return Values::write_null(cell, Fit::Overflow);
    }
    let (mut year, mut month, mut day) = (0, 0, 0);
    // SAFETY: arithmetic only.
    unsafe {
        pg_sys::j2date(
            days as i32 + pg_sys::POSTGRES_EPOCH_JDATE as i32,
            &mut year,
            &mut month,
            &mut day,
        )
    };
    let mut field = |separator: u8, number: i64, width: u32| {
        cell.push(separator);
        cell.extend((0..width).rev().map(|place| b'0' + (number / 10_i64.pow(place) % 10) as u8));
    };
    field(b'"', year.into(), 4);
    field(b'-', month.into(), 2);
    field(b'-', day.into(), 2);
    if let Some(time) = time {
        field(b'T', time / 3_600_000_000, 2);
        field(b':', time / 60_000_000 % 60, 2);
        field(b':', time / 1_000_000 % 60, 2);
        field(b'.', time % 1_000_000, 6);
    }
    cell.push(b'"');
    Fit::Whole
}

/// The one text for all the values that a foreign key takes for equal.
fn canonical(form: Form, scalar: Scalar, text: &[u8]) -> &[u8] {
    let without_trailing =
        |byte: u8| &text[..text.iter().rposition(|&last| last != byte).map_or(0, |at| at + 1)];
    match form {
        Form::Unpadded => without_trailing(b' '),
        // SAFETY: lower(text), as citext compares, on a text that is given with its length.
        Form::Lowercase => unsafe {
            let text = pg_sys::cstring_to_text_with_len(text.as_ptr().cast(), text.len() as _);
            let lower = pg_sys::F_LOWER_TEXT.into();
            varlena_bytes(pg_sys::OidFunctionCall1Coll(
                lower,
                pg_sys::DEFAULT_COLLATION_OID,
                text.into(),
            ))
        },
        Form::Number if text == b"-0" => b"0",
        Form::Number if text.contains(&b'.') && !text.contains(&b'e') => {
            let digits = without_trailing(b'0');
            digits.strip_suffix(b".").unwrap_or(digits)
        }
        Form::Instant if scalar == Scalar::Timestamp => {
            let in_utc = text.strip_suffix(b"+00").unwrap_or(text);
            in_utc.strip_suffix(b" 00:00:00").unwrap_or(in_utc)
        }
        _ => text,
    }
}
