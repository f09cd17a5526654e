//! Searching for keys, and comparing them, as a btree does.

use crate::pg::backend::{Local, empty_map};
use crate::pg::relation::Rel;
use crate::pg::value::Value;
use crate::pg::{Datum, Oid, catalog};
use pgrx::pg_sys;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::cmp::Ordering;
use std::ffi::c_int;

/// A key that compares a btree's column with a value of its own type, yet to be set.
pub fn scan_key(index: Rel, place: usize, strategy: u32) -> pg_sys::ScanKeyData {
    /// A family, an input type and a strategy.
    type Operator = (Oid, Oid, u32);
    static FUNCTIONS: Local<RefCell<FxHashMap<Operator, Oid>>> = Local::new(empty_map());
    assert!(place < index.definition().indnkeyatts as usize);
    // SAFETY: the place is a key column of the open btree.
    unsafe {
        let index = &*index.raw();
        let (family, input) = (*index.rd_opfamily.add(place), *index.rd_opcintype.add(place));
        let known = FUNCTIONS.borrow().get(&(family, input, strategy)).copied();
        let function = known.unwrap_or_else(|| {
            let function = pg_sys::get_opcode(pg_sys::get_opfamily_member(
                family,
                input,
                input,
                strategy as i16,
            ));
            if catalog::is_builtin(function) {
                FUNCTIONS.borrow_mut().insert((family, input, strategy), function);
            }
            function
        });
        let (mut key, collation) =
            (pg_sys::ScanKeyData::default(), *index.rd_indcollation.add(place));
        pg_sys::ScanKeyEntryInitialize(
            &mut key,
            0,
            place as i16 + 1,
            strategy as u16,
            Oid::INVALID,
            collation,
            function,
            Datum::null(),
        );
        key
    }
}

/// NULL finds the rows where the column is NULL.
pub fn set_argument(key: &mut pg_sys::ScanKeyData, value: Value) {
    key.sk_argument = value.unwrap_or(Datum::null());
    key.sk_flags =
        if value.is_none() { (pg_sys::SK_ISNULL | pg_sys::SK_SEARCHNULL) as c_int } else { 0 };
}

/// The order of two keys in a btree, from its column `first` on.
pub fn compare_keys(
    index: Rel,
    first: usize,
    pairs: impl Iterator<Item = (Value, Value)>,
) -> Ordering {
    const INTEGERS: Oid = pg_sys::INTEGER_BTREE_FAM_OID;
    const DESCENDING: i16 = 1;
    const NULLS_FIRST: i16 = 2;
    let compare = |(place, pair): (usize, (Value, Value))| {
        assert!(place < index.definition().indnkeyatts as usize);
        // SAFETY: the place is a key column of the open btree, whose first support function compares.
        unsafe {
            let option = *(*index.raw()).rd_indoption.add(place);
            let (order, reversed) = match pair {
                // The usual keys, without two calls into Postgres.
                (Some(a), Some(b)) if *(*index.raw()).rd_opfamily.add(place) == INTEGERS => {
                    // A function's result need not be sign-extended.
                    let unused_bits = match *(*index.raw()).rd_opcintype.add(place) {
                        pg_sys::INT2OID => 48,
                        pg_sys::INT4OID => 32,
                        _ => 0,
                    };
                    let [a, b] = [a, b].map(|datum| (datum.value() as i64) << unused_bits);
                    (a.cmp(&b), option & DESCENDING != 0)
                }
                (Some(a), Some(b)) => {
                    let function = pg_sys::index_getprocinfo(index.raw(), place as i16 + 1, 1);
                    let sign = pg_sys::FunctionCall2Coll(
                        function,
                        *(*index.raw()).rd_indcollation.add(place),
                        a,
                        b,
                    );
                    ((sign.value() as i32).cmp(&0), option & DESCENDING != 0)
                }
                (a, b) => (a.is_none().cmp(&b.is_none()), option & NULLS_FIRST != 0),
            };
            if reversed { order.reverse() } else { order }
        }
    };
    (first..).zip(pairs).map(compare).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}
