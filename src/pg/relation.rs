//! Open tables and indexes, and what their relcache entries say.

use super::column::Column;
use super::{Oid, compat, list, text};
use pgrx::pg_sys;
use smallvec::SmallVec;
use std::ffi::c_int;

#[derive(Clone, Copy)]
pub enum Lock {
    None = 0,
    Read = pg_sys::AccessShareLock as isize,
    Write = pg_sys::RowExclusiveLock as isize,
    /// The weakest lock that DDL takes.
    Maintain = pg_sys::ShareUpdateExclusiveLock as isize,
    Exclusive = pg_sys::AccessExclusiveLock as isize,
}

/// A relation that someone holds open.
#[derive(Clone, Copy, PartialEq)]
pub struct Rel(pg_sys::Relation);

impl Rel {
    /// # Safety
    /// The relation stays open while the result is in use.
    pub unsafe fn from_raw(relation: pg_sys::Relation) -> Self {
        Self(relation)
    }

    pub fn raw(self) -> pg_sys::Relation {
        self.0
    }

    fn entry(&self) -> &pg_sys::RelationData {
        // SAFETY: an open relation's entry does not move.
        unsafe { &*self.0 }
    }

    fn class(&self) -> &pg_sys::FormData_pg_class {
        // SAFETY: an open relation has its class row.
        unsafe { &*self.entry().rd_rel }
    }

    pub fn oid(self) -> Oid {
        self.entry().rd_id
    }

    pub fn name(self) -> String {
        text::name(&self.class().relname)
    }

    /// In the server's encoding.
    pub fn raw_name(&self) -> &[u8] {
        // SAFETY: a name is terminated within its array.
        unsafe { std::ffi::CStr::from_ptr(self.class().relname.data.as_ptr()) }.to_bytes()
    }

    pub fn schema(self) -> Oid {
        self.class().relnamespace
    }

    pub fn owner(self) -> Oid {
        self.class().relowner
    }

    pub fn access_method(self) -> Oid {
        self.class().relam
    }

    pub fn is_view(self) -> bool {
        self.class().relkind as u8 == pg_sys::RELKIND_VIEW
    }

    pub fn is_partitioned(self) -> bool {
        self.class().relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE
    }

    pub fn is_temporary(self) -> bool {
        self.class().relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
    }

    /// Whether it has a rule on a write that fires unless the session acts as a replica.
    pub fn has_ordinary_rules(self) -> bool {
        // SAFETY: the rules are read before anything can rebuild them.
        unsafe {
            let rules = self.entry().rd_rules.as_ref().map_or(&[][..], |all| {
                std::slice::from_raw_parts(all.rules, all.numLocks as usize)
            });
            rules.iter().any(|&rule| {
                (*rule).event != pg_sys::CmdType::CMD_SELECT && (*rule).enabled as u8 == b'O'
            })
        }
    }

    pub fn is_partition(self) -> bool {
        self.class().relispartition
    }

    /// Or had them once.
    pub fn has_descendants(self) -> bool {
        self.class().relhassubclass
    }

    pub fn has_row_security(self) -> bool {
        self.class().relrowsecurity
    }

    pub fn shape(self) -> pg_sys::TupleDesc {
        self.entry().rd_att
    }

    /// The number of columns, dropped ones included.
    pub fn width(self) -> usize {
        // SAFETY: an open relation has its descriptor.
        unsafe { (*self.shape()).natts as usize }
    }

    /// The columns that are not dropped.
    pub fn columns(self) -> Vec<Column> {
        // SAFETY: each position is within the descriptor.
        (0..self.width())
            .filter_map(|position| {
                Column::of(unsafe { &*compat::attribute(self.shape(), position) })
            })
            .collect()
    }

    pub fn blocks(self) -> u32 {
        // SAFETY: the relation is open.
        unsafe { pg_sys::RelationGetNumberOfBlocksInFork(self.0, pg_sys::ForkNumber::MAIN_FORKNUM) }
    }

    pub fn is_locked_by_me(self, at_least: Lock) -> bool {
        // SAFETY: the relation is open.
        unsafe { pg_sys::CheckRelationLockedByMe(self.0, at_least as c_int, true) }
    }

    /// Whether this transaction gave the table new files, as an ALTER TABLE that changes values does.
    pub fn was_rewritten(self) -> bool {
        compat::has_new_files(self.entry())
    }

    /// The subtransaction that created it, if this transaction did.
    pub fn created_in(self) -> Option<super::backend::Subtransaction> {
        Some(self.entry().rd_createSubid).filter(|&id| id != 0)
    }

    pub fn index_oids(self) -> SmallVec<[Oid; 8]> {
        // SAFETY: the entry's own list is read before anything can rebuild it. A copy is freed once read.
        unsafe {
            if self.entry().rd_indexvalid {
                return list::oids(self.entry().rd_indexlist).collect();
            }
            let indexes = pg_sys::RelationGetIndexList(self.0);
            let oids = list::oids(indexes).collect();
            pg_sys::list_free(indexes);
            oids
        }
    }

    /// The table's lock protects them.
    pub fn indexes(self) -> Vec<Open> {
        self.index_oids().into_iter().filter_map(Open::pin).collect()
    }

    /// The positions of the columns that a foreign key could reference.
    pub fn referenceable_columns(self) -> Vec<usize> {
        // SAFETY: the set is a copy.
        unsafe {
            let set = pg_sys::RelationGetIndexAttrBitmap(
                self.0,
                pg_sys::IndexAttrBitmapKind::INDEX_ATTR_BITMAP_KEY,
            );
            list::attribute_numbers(set).map(|number| number as usize - 1).collect()
        }
    }

    /// Leaves out the triggers that exist only in this backend's memory.
    pub fn triggers(self) -> Vec<Trigger> {
        // SAFETY: the descriptor is read before anything can rebuild it.
        let triggers = unsafe {
            self.entry().trigdesc.as_ref().map_or(&[][..], |all| {
                std::slice::from_raw_parts(all.triggers, all.numtriggers as usize)
            })
        };
        let describe = |trigger: &pg_sys::Trigger| Trigger {
            function: trigger.tgfoid,
            constraint: trigger.tgconstraint,
            internal: trigger.tgisinternal,
            disabled: trigger.tgenabled as u8 == pg_sys::TRIGGER_DISABLED,
            deferrable: trigger.tgdeferrable,
            kind: trigger.tgtype as u32,
        };
        triggers.iter().filter(|trigger| trigger.tgoid != Oid::INVALID).map(describe).collect()
    }

    pub fn has_triggers(self) -> bool {
        !self.entry().trigdesc.is_null()
    }

    /// For an index: its row of `pg_index`.
    pub fn definition(&self) -> &pg_sys::FormData_pg_index {
        // SAFETY: an open index has that row.
        unsafe { self.entry().rd_index.as_ref().expect("an index") }
    }

    /// For an index: the position in its table of each key column, or `None` for an expression.
    pub fn key_positions(self) -> Vec<Option<usize>> {
        let definition = self.definition();
        // SAFETY: `indkey` has an item for each column.
        let numbers = unsafe { definition.indkey.values.as_slice(definition.indnkeyatts as usize) };
        numbers.iter().map(|&number| (number as usize).checked_sub(1)).collect()
    }

    /// For an index: every column of the table that it depends on, or `None` for the whole row.
    pub fn indexed_columns(self) -> Option<Vec<usize>> {
        let definition = self.definition();
        // SAFETY: the index is open, and the expressions are copies.
        unsafe {
            let mut set = std::ptr::null_mut();
            pg_sys::pull_varattnos(pg_sys::RelationGetIndexExpressions(self.0).cast(), 1, &mut set);
            pg_sys::pull_varattnos(pg_sys::RelationGetIndexPredicate(self.0).cast(), 1, &mut set);
            let plain = definition
                .indkey
                .values
                .as_slice(definition.indnatts as usize)
                .iter()
                .copied()
                .filter(|&n| n != 0);
            plain
                .chain(list::attribute_numbers(set))
                .map(|number| usize::try_from(number - 1).ok())
                .collect()
        }
    }

    pub fn is_partial(self) -> bool {
        let predicate = pg_sys::Anum_pg_index_indpred as c_int;
        // SAFETY: an open index has its whole row.
        unsafe {
            !pg_sys::heap_attisnull(self.entry().rd_indextuple, predicate, std::ptr::null_mut())
        }
    }

    /// For an index: whether its column at `place` compares as `column` does by default.
    pub fn compares_like(self, place: usize, column: &Column) -> bool {
        // SAFETY: `place` is a key column of the open index.
        unsafe {
            let default = pg_sys::GetDefaultOpClass(column.base_type, pg_sys::BTREE_AM_OID);
            default != Oid::INVALID
                && *self.entry().rd_opfamily.add(place) == pg_sys::get_opclass_family(default)
                && *self.entry().rd_indcollation.add(place) == column.collation
        }
    }

    /// For an index: whether it has key columns only, all ascending with nulls last.
    pub fn is_plainly_ordered(self) -> bool {
        let (all, keys) = (self.definition().indnatts, self.definition().indnkeyatts);
        // SAFETY: there is an option for each key column.
        all == keys
            && (0..keys as usize).all(|place| unsafe { *self.entry().rd_indoption.add(place) } == 0)
    }

    /// For an index: false if it was built so recently that this transaction's snapshots could miss rows in it.
    pub fn is_usable(self) -> bool {
        // SAFETY: an open index has its whole row.
        !self.definition().indcheckxmin
            || unsafe {
                pg_sys::TransactionIdPrecedes(
                    pg_sys::htup::HeapTupleHeaderGetXmin((*self.entry().rd_indextuple).t_data),
                    pg_sys::TransactionXmin,
                )
            }
    }

    /// For an index: whether it serves nothing but nearest-neighbour searches.
    pub fn only_orders_by_distance(self) -> bool {
        // SAFETY: an open index has its access method.
        let method = unsafe { &*self.entry().rd_indam };
        method.amcanorderbyop && method.amgetbitmap.is_none()
    }
}

pub struct Trigger {
    pub function: Oid,
    pub constraint: Oid,
    pub internal: bool,
    pub disabled: bool,
    pub deferrable: bool,
    kind: u32,
}

impl Trigger {
    pub fn is_per_statement(&self) -> bool {
        self.kind & pg_sys::TRIGGER_TYPE_ROW == 0
    }

    pub fn runs_before_inserting_a_row(&self) -> bool {
        let wanted =
            pg_sys::TRIGGER_TYPE_ROW | pg_sys::TRIGGER_TYPE_BEFORE | pg_sys::TRIGGER_TYPE_INSERT;
        self.kind & wanted == wanted
    }
}

/// Holds a relation open. It belongs to the whole transaction, so a rollback to a savepoint leaves it valid;
/// one that is kept in a static must be dropped before the transaction ends. Its lock lasts until then.
pub struct Open(Rel);

impl Open {
    /// `None` if there is no such relation.
    pub fn new(oid: Oid, lock: Lock) -> Option<Self> {
        // SAFETY: returns null or an open relation.
        Self::adopt(for_transaction(|| unsafe { pg_sys::try_relation_open(oid, lock as c_int) }))
    }

    /// Without a lock, for an index of a table that is locked.
    pub fn pin(oid: Oid) -> Option<Self> {
        // SAFETY: returns null or an open relation.
        Self::adopt(for_transaction(|| unsafe { pg_sys::RelationIdGetRelation(oid) }))
    }

    fn adopt(relation: pg_sys::Relation) -> Option<Self> {
        (!relation.is_null()).then(|| Self(Rel(relation)))
    }

    pub fn lock(&self, lock: Lock) {
        // SAFETY: the relation is open.
        for_transaction(|| unsafe { pg_sys::LockRelationOid(self.oid(), lock as c_int) });
    }
}

impl std::ops::Deref for Open {
    type Target = Rel;
    fn deref(&self) -> &Rel {
        &self.0
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: gives back the reference that was taken under the same owner.
        for_transaction(|| unsafe { pg_sys::RelationClose(self.0.0) });
    }
}

/// Charges the locks and pins that `body` takes to the top transaction.
pub fn for_transaction<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: swaps a pointer of the backend; an abort sets it anew.
    unsafe {
        let owner = pg_sys::CurrentResourceOwner;
        pg_sys::CurrentResourceOwner = pg_sys::TopTransactionResourceOwner;
        let result = body();
        pg_sys::CurrentResourceOwner = owner;
        result
    }
}
