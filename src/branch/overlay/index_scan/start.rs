//! Starting the two sides of a scan with its keys.

use super::{BranchRows, Merged};
use crate::branch::overlay::listed::Listed;
use crate::branch::storage::{Storage, Store};
use crate::pg::relation::Rel;
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{backend, compat, heap, memory};
use pgrx::pg_sys::{self, IndexScanDesc, Relation, ScanDirection, ScanKey, ScanKeyData};
use std::ffi::c_int;
use std::ptr::null_mut;

impl Merged {
    unsafe fn keys<'a>(&self) -> &'a [ScanKeyData] {
        // SAFETY: the scan has this many keys.
        if self.shared.numberOfKeys == 0 {
            &[]
        } else {
            unsafe {
                std::slice::from_raw_parts(self.shared.keyData, self.shared.numberOfKeys as usize)
            }
        }
    }

    pub(super) unsafe fn restart(&mut self) {
        // SAFETY: the scan has its snapshot and its keys.
        unsafe {
            let view = View::from_raw(self.shared.xs_snapshot);
            // A scan runs in parallel only if its snapshot sees no change.
            let storage =
                self.table.overlay_for(view).filter(|_| self.shared.parallel_scan.is_null());
            let may_order = storage.is_some() && self.index.is_btree && !self.is_bitmap();
            self.ordered = may_order && !self.finds_one_key();
            self.prepare(self.main, self.shared.heapRelation);
            (*self.main).parallel_scan = self.shared.parallel_scan;
            self.methods.amrescan.expect("an index can be scanned")(
                self.main,
                self.shared.keyData,
                self.shared.numberOfKeys,
                self.shared.orderByData,
                self.shared.numberOfOrderBys,
            );
            self.shared.xs_hitupdesc = (*self.main).xs_hitupdesc;
            (self.positions, self.last, self.direction) =
                (Default::default(), None, ScanDirection::NoMovementScanDirection);
            self.unstarted = storage;
            // A transaction's one snapshot can see its own row beside main's, which another has deleted since.
            let is_lookup = may_order
                && !self.ordered
                && view.is_mvcc()
                && !backend::keeps_one_snapshot()
                && storage.is_some_and(|storage| {
                    storage.layout.key_index == Some(self.index.rel.oid())
                        && !storage.layout.key_is_deferrable
                });
            if !is_lookup {
                self.start_branch_side();
            }
        }
    }

    fn is_bitmap(&self) -> bool {
        self.shared.heapRelation.is_null()
    }

    /// Gives an inner scan what `index_beginscan` gave this one.
    unsafe fn prepare(&mut self, inner: IndexScanDesc, table: Relation) {
        // SAFETY: the caller passes a live inner scan.
        unsafe {
            compat::inherit_scan(inner, &raw mut self.shared);
            (*inner).heapRelation = if self.is_bitmap() { null_mut() } else { table };
            (*inner).xs_want_itup = self.shared.xs_want_itup || self.ordered;
            (*inner).kill_prior_tuple = false;
        }
    }

    pub(super) unsafe fn start_branch_side(&mut self) {
        let Some(storage) = self.unstarted.take() else { return };
        // SAFETY: the keys' values live until the next rescan.
        memory::within(self.context, || unsafe {
            if let BranchRows::None = self.branch {
                self.table.sync_indexes();
                self.branch = self.open_branch_rows(storage);
            }
            match self.branch {
                BranchRows::Twin(twin) => {
                    self.prepare(twin, storage.heap(Store::Twin).table.raw());
                    let restart = self.methods.amrescan.expect("an index can be scanned");
                    restart(twin, self.keys_for_twin(twin), (*twin).numberOfKeys, null_mut(), 0);
                }
                BranchRows::Listed(listed) => (*listed).fill(&self.shared, self.ordered),
                BranchRows::None => {}
            }
        })
    }

    unsafe fn open_branch_rows(&self, storage: &'static Storage) -> BranchRows {
        // SAFETY: the twin's index has the same access method, and stays pinned as long as the table.
        unsafe {
            match self.index.twin(storage).filter(|twin| {
                self.shared.numberOfOrderBys == 0 && twin.is_usable() && !self.may_outlive(***twin)
            }) {
                Some(twin) => {
                    let key_count = self.shared.numberOfKeys + c_int::from(self.index.is_btree);
                    BranchRows::Twin(self.methods.ambeginscan.expect("an index can be scanned")(
                        twin.raw(),
                        key_count,
                        0,
                    ))
                }
                None => {
                    BranchRows::Listed(memory::owned(Listed::new(self.table, self.index, storage)))
                }
            }
        }
    }

    /// A cursor survives a rollback to a savepoint, and an index that was built since does not.
    unsafe fn may_outlive(&self, twin: Rel) -> bool {
        // SAFETY: the scan has its snapshot by now.
        let is_query = unsafe { View::from_raw(self.shared.xs_snapshot) }.is_mvcc();
        is_query && twin.created_in().is_some_and(|id| id > backend::owning_subtransaction())
    }

    /// Whether each key column is compared for equality with one value, so that order does not matter.
    unsafe fn finds_one_key(&self) -> bool {
        let is_plain_equality = |key: &ScanKeyData| {
            key.sk_strategy == pg_sys::BTEqualStrategyNumber as u16
                && key.sk_flags & !(pg_sys::SK_ISNULL as c_int) == 0
        };
        // SAFETY: the scan is live.
        let keys = unsafe { self.keys() };
        (1..=self.index.rel.definition().indnkeyatts)
            .all(|column| keys.iter().any(|key| key.sk_attno == column && is_plain_equality(key)))
    }

    /// A btree on the twin has the content number in front, so each key moves one column on.
    unsafe fn keys_for_twin(&mut self, twin: IndexScanDesc) -> ScanKey {
        if !self.index.is_btree {
            return self.shared.keyData;
        }
        // SAFETY: the array has room for the keys and, behind them, for the members of row comparisons.
        unsafe {
            let members = |key: &ScanKeyData| {
                let first = key.sk_argument.cast_mut_ptr::<ScanKeyData>();
                let is_row = key.sk_flags & pg_sys::SK_ROW_HEADER as c_int != 0;
                let count = if is_row {
                    1 + (0..)
                        .take_while(|&at| {
                            (*first.add(at)).sk_flags & pg_sys::SK_ROW_END as c_int == 0
                        })
                        .count()
                } else {
                    0
                };
                (0..count).map(move |at| *first.add(at))
            };
            let keys = self.keys();
            if self.twin_keys.is_null() {
                let count = 1 + keys.len() + keys.iter().flat_map(members).count();
                self.twin_keys = pg_sys::palloc(count * size_of::<ScanKeyData>()).cast();
                self.twin_keys.write(heap::scan_key(
                    Rel::from_raw((*twin).indexRelation),
                    0,
                    pg_sys::BTEqualStrategyNumber,
                ));
            }
            heap::set_argument(&mut *self.twin_keys, self.table.content.to_sql());
            let moved = |key: ScanKeyData| ScanKeyData { sk_attno: key.sk_attno + 1, ..key };
            let mut spare = self.twin_keys.add(1 + keys.len());
            for (at, key) in keys.iter().enumerate() {
                let argument = if members(key).len() > 0 { spare.into() } else { key.sk_argument };
                self.twin_keys
                    .add(1 + at)
                    .write(ScanKeyData { sk_argument: argument, ..moved(*key) });
                for member in members(key) {
                    spare.write(moved(member));
                    spare = spare.add(1);
                }
            }
            self.twin_keys
        }
    }
}
