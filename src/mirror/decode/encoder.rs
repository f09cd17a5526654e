//! Tuples as rows of properties. The stream, the copy, the comparison and a branch all use this one encoder.

use super::values::{Fit, Values};
use crate::mirror::fault::{Fault, Reason};
use crate::mirror::model::{Form, Leaf, Model, Table};
use crate::mirror::plan::Row;
use crate::pg::memory::Scratch;
use crate::pg::{Code, Datum, Error, faults, list};
use pgrx::pg_sys::{self, HeapTupleData, Relation};
use std::cell::Cell;
use std::collections::HashMap;

/// ArcadeDB's index pages and request bodies hold somewhat more than these.
const MAX_KEY_BYTES: usize = 16 << 10;
const MAX_ROW_BYTES: usize = 64 << 20;

thread_local! {
    static IN_HAND: Cell<Option<u32>> = const { Cell::new(None) };
}

/// The table whose row was being encoded when an error was raised.
pub fn relation_in_hand() -> Option<u32> {
    IN_HAND.take()
}

#[derive(Clone, Copy)]
pub struct Tuple<'a> {
    relation: Relation,
    tuple: &'a HeapTupleData,
    is_from_wal: bool,
}

impl<'a> Tuple<'a> {
    /// # Safety
    /// `relation` is open for as long as `tuple` lives, and describes it.
    pub(super) unsafe fn from_heap(relation: Relation, tuple: &'a HeapTupleData) -> Self {
        Self { relation, tuple, is_from_wal: false }
    }

    /// # Safety
    /// As for `from_heap`.
    pub(super) unsafe fn from_wal(relation: Relation, tuple: &'a HeapTupleData) -> Self {
        Self { relation, tuple, is_from_wal: true }
    }

    /// Tells two versions of a row apart.
    pub fn version(&self) -> u64 {
        let place = self.tuple.t_self;
        // SAFETY: a tuple has its header.
        let creator: u32 = unsafe { (*self.tuple.t_data).t_choice.t_heap.t_xmin }.into();
        u64::from(creator) << 32 | u64::from(place.ip_blkid.bi_lo) << 16 | u64::from(place.ip_posid)
    }
}

/// Why a tuple gave no row.
pub enum Refused {
    /// The table was not then as the model describes it.
    Altered,
    Because(Reason),
}

impl From<Refused> for Fault {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Altered => Reason::Interrupted.into(),
            Refused::Because(reason) => reason.into(),
        }
    }
}

pub struct Encoder<'a> {
    model: &'a Model,
    /// With the position of their table.
    leaves: HashMap<u32, (usize, &'a Leaf), fnv::FnvBuildHasher>,
    values: Values,
    scratch: Scratch,
    datums: Vec<Datum>,
    nulls: Vec<bool>,
    overflowed: Vec<usize>,
    row: Row,
}

impl<'a> Encoder<'a> {
    /// It lives in the current memory context.
    pub fn new(model: &'a Model) -> Self {
        let leaves = (model.tables.iter().enumerate())
            .flat_map(|(index, table)| {
                table.leaves.iter().map(move |leaf| (leaf.relation, (index, leaf)))
            })
            .collect();
        let (datums, nulls, overflowed, row) = Default::default();
        Self {
            model,
            leaves,
            values: Values::new(),
            scratch: Scratch::new(),
            datums,
            nulls,
            overflowed,
            row,
        }
    }

    /// The position of the mirrored table whose rows this leaf holds.
    pub fn table_of(&self, leaf: u32) -> Option<usize> {
        self.leaves.get(&leaf).map(|(index, _)| *index)
    }

    /// Whether the WAL told which row an update or a delete of this tuple's table was about.
    pub fn is_identified(&self, tuple: Tuple) -> bool {
        let (table, leaf) = self.place(tuple);
        // SAFETY: the relation is open, and this lookup is made for historic snapshots.
        unsafe {
            match (*(*tuple.relation).rd_rel).relreplident as u8 {
                pg_sys::REPLICA_IDENTITY_FULL => true,
                pg_sys::REPLICA_IDENTITY_DEFAULT => table.has_primary_key,
                pg_sys::REPLICA_IDENTITY_INDEX => self.scratch.fresh(|| {
                    let identity: Vec<_> = list::attribute_numbers(
                        pg_sys::RelationGetIdentityKeyBitmap(tuple.relation),
                    )
                    .collect();
                    table.properties[..table.key]
                        .iter()
                        .all(|key| identity.contains(&leaf.attributes[key.column]))
                }),
                _ => false,
            }
        }
    }

    /// Only the properties that find the row.
    pub fn identity(&mut self, tuple: Tuple) -> Result<&Row, Refused> {
        self.encode(tuple, self.place(tuple).0.identity())?;
        Ok(&self.row)
    }

    pub fn row(&mut self, tuple: Tuple) -> Result<&Row, Refused> {
        let (table, _) = self.place(tuple);
        self.encode(tuple, table.properties.len())?;
        if table.tenant.is_some_and(|tenant| is_blank(self.row.cell(tenant))) {
            return Err(Refused::Because(Reason::TenantRequired));
        }
        if self.row.bytes() > MAX_ROW_BYTES {
            Err(Refused::Because(Reason::TransactionTooLarge))
        } else {
            Ok(&self.row)
        }
    }

    fn place(&self, tuple: Tuple) -> (&'a Table, &'a Leaf) {
        // SAFETY: the relation is open.
        let (index, leaf) = self.leaves[&unsafe { (*tuple.relation).rd_id }.to_u32()];
        (&self.model.tables[index], leaf)
    }

    fn encode(&mut self, tuple: Tuple, count: usize) -> Result<(), Refused> {
        let (table, leaf) = self.place(tuple);
        // SAFETY: the relation is open, and describes the tuple; the arrays have room for each attribute.
        let shape = unsafe {
            let shape = pgrx::PgTupleDesc::from_pg_unchecked((*tuple.relation).rd_att);
            self.datums.resize(shape.len(), Datum::null());
            self.nulls.resize(shape.len(), true);
            let tuple = std::ptr::from_ref(tuple.tuple).cast_mut();
            pg_sys::heap_deform_tuple(
                tuple,
                shape.as_ptr(),
                self.datums.as_mut_ptr(),
                self.nulls.as_mut_ptr(),
            );
            shape
        };
        self.row.clear();
        self.overflowed.clear();
        IN_HAND.set(Some(table.relation));
        let outcome = self.scratch.fresh(|| {
            for (index, property) in table.properties[..count].iter().enumerate() {
                let at = leaf.attributes[property.column] as usize - 1;
                let attribute =
                    shape.get(at).filter(|found| found.atttypid.to_u32() == property.sql_type);
                let is_varlena = attribute.ok_or(Refused::Altered)?.attlen == -1;
                let (datum, is_null) = (self.datums[at], self.nulls[at]);
                // SAFETY: the datum has the property's type, as was just checked.
                let fit = self.row.push(|cell| unsafe {
                    match property.form {
                        _ if is_null => Values::write_null(cell, Fit::Whole),
                        _ if is_varlena && tuple.is_from_wal && is_on_disk(datum) => Fit::Whole,
                        Form::Overflow(of) if !self.overflowed.contains(&of) => {
                            Values::write_null(cell, Fit::Whole)
                        }
                        _ => self.values.write(property, datum, cell),
                    }
                });
                match fit {
                    _ if index < table.key && is_null => {
                        return Err(Refused::Because(Reason::MissingPrimaryKey));
                    }
                    Fit::Whole => {}
                    _ if index < table.key => {
                        return Err(Refused::Because(Reason::UnsupportedValue));
                    }
                    Fit::Unequal => {}
                    Fit::Overflow => self.overflowed.push(index),
                }
            }
            inject_leaks(self.row.prefix(count));
            let is_too_long = self.row.prefix(table.key).len() > MAX_KEY_BYTES;
            if is_too_long { Err(Refused::Because(Reason::UnsupportedValue)) } else { Ok(()) }
        });
        IN_HAND.set(None);
        outcome
    }
}

/// A TOAST pointer that decoding has not resolved: the update left the value alone.
unsafe fn is_on_disk(datum: Datum) -> bool {
    let value = datum.cast_mut_ptr::<pg_sys::varlena>();
    // SAFETY: the caller's datum is a varlena, whose tag is read only if it is external.
    unsafe {
        pgrx::varatt_is_1b_e(value)
            && u32::from(pgrx::vartag_1b_e(value)) == pg_sys::vartag_external::VARTAG_ONDISK
    }
}

fn is_blank(cell: &[u8]) -> bool {
    match cell {
        [b'"', first, ..] if first.is_ascii_alphanumeric() => false,
        [b'"', ..] => {
            serde_json::from_slice::<String>(cell).is_ok_and(|text| text.trim().is_empty())
        }
        _ => cell == b"null",
    }
}

/// Lets tests see that not even an error or a panic that quotes a row gets out.
fn inject_leaks(row: &[u8]) {
    assert!(!faults::switched_on("mirror_panic_with_row"), "{}", row.escape_ascii());
    if faults::switched_on("mirror_error_with_row") {
        Error::new(Code::BAD_ARGUMENT, row.escape_ascii().to_string()).raise();
    }
}
