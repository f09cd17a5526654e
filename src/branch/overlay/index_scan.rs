//! An index scan that merges main's index with the branch's rows, in the index's own order.

use super::listed::Listed;
use super::patch::original_methods;
use super::table::{self, Index, Table};
use super::{bitmap, fetch, tid};
use crate::branch::storage::{Storage, Store};
use crate::pg::relation::Rel;
use crate::pg::tuple::{Tid, View};
use crate::pg::value::{ToSql, Value, split};
use crate::pg::{boundary, compat, heap, memory};
use pgrx::pg_sys::{
    self, IndexAmRoutine, IndexScanDesc, IndexTuple, Relation, ScanDirection, ScanKey, ScanKeyData,
};
use std::cmp::Ordering;
use std::ffi::c_int;
use std::ptr::null_mut;

pub fn wrap(original: IndexAmRoutine) -> IndexAmRoutine {
    IndexAmRoutine {
        ambeginscan: Some(begin),
        amrescan: Some(rescan),
        amendscan: Some(end),
        amgettuple: original.amgettuple.and(Some(next)),
        amgetbitmap: original.amgetbitmap.and(Some(fill_bitmap)),
        ammarkpos: original.ammarkpos.and(Some(mark)),
        amrestrpos: original.amrestrpos.and(Some(restore)),
        ..original
    }
}

/// One of the method's own functions, to call without a guard.
macro_rules! original {
    ($scan:expr, $method:ident) => {
        original_methods((*$scan).indexRelation).$method.expect("a method that the index has")
    };
}

const MAIN: usize = 0;
const BRANCH: usize = 1;

/// The next row of one side, as its scan returned it.
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub tid: pg_sys::ItemPointerData,
    pub recheck: bool,
    pub index_tuple: IndexTuple,
    pub heap_tuple: pg_sys::HeapTuple,
}

#[derive(Clone, Copy, Default)]
enum Position {
    #[default]
    Behind,
    At(Head),
    Done,
}

enum BranchRows {
    None,
    Twin(IndexScanDesc),
    Listed(*mut Listed),
}

/// Its `opaque` points to itself, which tells it from a scan that began before the index was patched.
#[repr(C)]
struct Merged {
    shared: pg_sys::IndexScanDescData,
    table: &'static Table,
    index: &'static Index,
    methods: &'static IndexAmRoutine,
    context: pg_sys::MemoryContext,
    main: IndexScanDesc,
    branch: BranchRows,
    /// The storage whose side of the scan has yet to start. In a lookup by key it may never: if main's row is not
    /// hidden, the branch has none.
    unstarted: Option<&'static Storage>,
    twin_keys: ScanKey,
    /// Rows from the two sides must interleave.
    ordered: bool,
    direction: ScanDirection::Type,
    positions: [Position; 2],
    marked: [Position; 2],
    /// The side whose scan is still on the row that was returned last.
    last: Option<usize>,
    /// Index tuples of its own: two marked, two restored, one returned.
    copies: [IndexTuple; 5],
}

unsafe fn ours<'a>(scan: IndexScanDesc) -> Option<&'a mut Merged> {
    // SAFETY: the caller passes a live scan.
    unsafe { ((*scan).opaque == scan.cast()).then(|| &mut *scan.cast()) }
}

unsafe extern "C-unwind" fn begin(relation: Relation, keys: c_int, orders: c_int) -> IndexScanDesc {
    // SAFETY: Postgres passes a patched index. The scan grows in place, so that Postgres can free it as its own.
    boundary(|| unsafe {
        let (table, methods) = (
            table::find((*(*relation).rd_index).indrelid).expect("a patched table"),
            original_methods(relation),
        );
        let main = methods.ambeginscan.expect("an index can be scanned")(relation, keys, orders);
        let scan = pg_sys::repalloc(
            pg_sys::RelationGetIndexScan(relation, keys, orders).cast(),
            size_of::<Merged>(),
        )
        .cast::<Merged>();
        scan.write(Merged {
            shared: pg_sys::IndexScanDescData {
                opaque: scan.cast(),
                xs_itupdesc: (*relation).rd_att,
                ..scan.cast::<pg_sys::IndexScanDescData>().read()
            },
            table,
            index: table.index((*relation).rd_id),
            methods,
            context: pg_sys::CurrentMemoryContext,
            main,
            branch: BranchRows::None,
            unstarted: None,
            twin_keys: null_mut(),
            ordered: false,
            direction: ScanDirection::NoMovementScanDirection,
            positions: Default::default(),
            marked: Default::default(),
            last: None,
            copies: [null_mut(); 5],
        });
        scan.cast()
    })
}

unsafe extern "C-unwind" fn rescan(
    scan: IndexScanDesc,
    keys: ScanKey,
    key_count: c_int,
    orders: ScanKey,
    order_count: c_int,
) {
    // SAFETY: Postgres passes what the index's method takes.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else {
            return original!(scan, amrescan)(scan, keys, key_count, orders, order_count);
        };
        for (given, own, count) in [
            (keys, (*scan).keyData, (*scan).numberOfKeys),
            (orders, (*scan).orderByData, (*scan).numberOfOrderBys),
        ] {
            if !given.is_null() && count > 0 {
                own.copy_from(given, count as usize);
            }
        }
        memory::within(merged.context, || merged.restart());
    })
}

unsafe extern "C-unwind" fn end(scan: IndexScanDesc) {
    // SAFETY: Postgres passes a live scan, and frees it next.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else { return original!(scan, amendscan)(scan) };
        let twin = match merged.branch {
            BranchRows::Twin(twin) => Some(twin),
            BranchRows::Listed(listed) => return_memory(listed),
            BranchRows::None => None,
        };
        for inner in [Some(merged.main), twin].into_iter().flatten() {
            original!(scan, amendscan)(inner);
            pg_sys::IndexScanEnd(inner);
        }
        let owned = merged
            .copies
            .iter()
            .map(|copy| copy.cast())
            .chain([merged.twin_keys.cast::<std::ffi::c_void>()]);
        owned.filter(|memory| !memory.is_null()).for_each(|memory| pg_sys::pfree(memory));
    })
}

unsafe fn return_memory(listed: *mut Listed) -> Option<IndexScanDesc> {
    // SAFETY: the caller passes a live list.
    unsafe { (*listed).release() };
    None
}

unsafe extern "C-unwind" fn next(scan: IndexScanDesc, direction: ScanDirection::Type) -> bool {
    // SAFETY: Postgres passes a live scan.
    unsafe {
        match ours(scan) {
            Some(merged) => boundary(|| merged.next(direction)),
            None => original!(scan, amgettuple)(scan, direction),
        }
    }
}

unsafe extern "C-unwind" fn fill_bitmap(
    scan: IndexScanDesc,
    bitmap: *mut pg_sys::TIDBitmap,
) -> i64 {
    // SAFETY: Postgres passes what the index's method takes.
    boundary(|| unsafe {
        let fill = original!(scan, amgetbitmap);
        let Some(merged) = ours(scan) else { return fill(scan, bitmap) };
        fill(merged.main, bitmap)
            + match merged.branch {
                BranchRows::None => 0,
                BranchRows::Twin(twin) => bitmap::add_twin_rows(bitmap, |twins| fill(twin, twins)),
                BranchRows::Listed(listed) => (*listed).add_to(bitmap),
            }
    })
}

unsafe extern "C-unwind" fn mark(scan: IndexScanDesc) {
    // SAFETY: Postgres passes a live scan.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else { return original!(scan, ammarkpos)(scan) };
        merged.start_branch_side();
        merged.marked = merged.copied(merged.positions, 0);
        merged.on_unfinished_sides(original!(scan, ammarkpos), Listed::mark);
    })
}

unsafe extern "C-unwind" fn restore(scan: IndexScanDesc) {
    // SAFETY: Postgres passes a live scan that it has marked.
    boundary(|| unsafe {
        let Some(merged) = ours(scan) else { return original!(scan, amrestrpos)(scan) };
        (merged.positions, merged.last) = (merged.copied(merged.marked, 2), None);
        merged.on_unfinished_sides(original!(scan, amrestrpos), Listed::restore);
    })
}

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

    unsafe fn restart(&mut self) {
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
            let is_lookup = may_order
                && !self.ordered
                && view.is_mvcc()
                && !view.takes_predicate_locks()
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

    unsafe fn start_branch_side(&mut self) {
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
        is_query
            && twin.created_in().is_some_and(|id| id > crate::pg::backend::owning_subtransaction())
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

    unsafe fn advance(&mut self, side: usize, direction: ScanDirection::Type) -> Option<Head> {
        // SAFETY: the inner scans are live.
        unsafe {
            let inner = match (side, &self.branch) {
                (MAIN, _) => self.main,
                (_, &BranchRows::Twin(twin)) => twin,
                (_, &BranchRows::Listed(listed)) => return (*listed).step(direction),
                (_, BranchRows::None) => return None,
            };
            (*inner).kill_prior_tuple = self.shared.kill_prior_tuple && self.last == Some(side);
            let found =
                self.methods.amgettuple.expect("an index that returns rows")(inner, direction);
            let inner = &*inner;
            found.then_some(Head {
                tid: inner.xs_heaptid,
                recheck: inner.xs_recheck,
                index_tuple: inner.xs_itup,
                heap_tuple: inner.xs_hitup,
            })
        }
    }

    /// One side is on the row that was returned last and the other just past it, or off its end. So when the scan
    /// turns around, one step on each side gives the two candidates.
    unsafe fn next(&mut self, direction: ScanDirection::Type) -> bool {
        if std::mem::replace(&mut self.direction, direction) != direction {
            self.positions = Default::default();
        }
        // SAFETY: the heads' tuples live until their scans move.
        unsafe {
            for side in [MAIN, BRANCH] {
                if side == BRANCH && self.unstarted.is_some() {
                    let main_has_it = matches!(self.positions[MAIN], Position::At(_))
                        || fetch::has_shown_mains_row(self.shared.xs_heapfetch);
                    if main_has_it && direction == ScanDirection::ForwardScanDirection {
                        break;
                    }
                    self.start_branch_side();
                }
                if let Position::Behind = self.positions[side] {
                    self.positions[side] =
                        self.advance(side, direction).map_or(Position::Done, Position::At);
                }
            }
            let by_distance = match self.branch {
                _ if self.shared.numberOfOrderBys == 0 => None,
                BranchRows::Listed(listed) => Some(&mut *listed),
                _ => {
                    let main = &*self.main;
                    (
                        self.shared.xs_orderbyvals,
                        self.shared.xs_orderbynulls,
                        self.shared.xs_recheckorderby,
                    ) = (main.xs_orderbyvals, main.xs_orderbynulls, main.xs_recheckorderby);
                    None
                }
            };
            let (side, head) = match (self.positions, by_distance) {
                ([Position::At(main), Position::At(branch)], None) => {
                    let branch_is_later = !self.ordered || self.compare(main, branch).is_le();
                    if branch_is_later == (direction != ScanDirection::BackwardScanDirection) {
                        (MAIN, main)
                    } else {
                        (BRANCH, branch)
                    }
                }
                ([Position::At(main), other], Some(listed)) => {
                    match (listed.is_nearer(&*self.main, &mut self.shared), other) {
                        (true, Position::At(branch)) => (BRANCH, branch),
                        _ => (MAIN, main),
                    }
                }
                ([Position::At(main), _], None) => (MAIN, main),
                ([_, Position::At(branch)], listed) => {
                    listed.inspect(|listed| listed.report_distance(&mut self.shared));
                    (BRANCH, branch)
                }
                _ => return false,
            };
            self.positions[side] = Position::Behind;
            self.last = (!self.copies.contains(&head.index_tuple) || head.index_tuple.is_null())
                .then_some(side);
            self.present(side, head);
        }
        true
    }

    fn prefix(&self, side: usize) -> usize {
        usize::from(
            side == BRANCH && self.index.is_btree && matches!(self.branch, BranchRows::Twin(_)),
        )
    }

    unsafe fn values(&self, side: usize, head: Head) -> impl Iterator<Item = Value> + use<> {
        const MAX: usize = pg_sys::INDEX_MAX_KEYS as usize;
        let (mut datums, mut nulls) = ([pg_sys::Datum::null(); MAX], [false; MAX]);
        // SAFETY: the tuple is from the index whose descriptor is used.
        unsafe {
            let shape = match (side, &self.branch) {
                (BRANCH, &BranchRows::Twin(twin)) => (*(*twin).indexRelation).rd_att,
                _ => self.index.rel.shape(),
            };
            pg_sys::index_deform_tuple(
                head.index_tuple,
                shape,
                datums.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
        }
        (self.prefix(side)..MAX).map(move |place| (!nulls[place]).then_some(datums[place]))
    }

    unsafe fn compare(&self, main: Head, branch: Head) -> Ordering {
        // SAFETY: an ordered scan asks both sides for index tuples.
        let pairs = unsafe { self.values(MAIN, main).zip(self.values(BRANCH, branch)) };
        heap::compare_keys(
            *self.index.rel,
            0,
            pairs.take(self.index.rel.definition().indnkeyatts as usize),
        )
    }

    unsafe fn present(&mut self, side: usize, head: Head) {
        tid::refuse_if_too_large(self.table.rel.oid(), Tid::from(head.tid).block + 1);
        let index_only = self.shared.xs_want_itup;
        self.shared.xs_heaptid = match side {
            BRANCH => tid::in_twin(head.tid),
            _ if index_only
                && (self.unstarted.is_some() || !matches!(self.branch, BranchRows::None)) =>
            {
                tid::unmapped(head.tid)
            }
            _ => head.tid,
        };
        (self.shared.xs_recheck, self.shared.xs_itup, self.shared.xs_hitup) =
            (head.recheck, head.index_tuple, head.heap_tuple);
        if index_only && self.prefix(side) > 0 {
            // SAFETY: the twin's index has the same columns after its first.
            unsafe {
                let (mut datums, mut nulls) = split(self.values(side, head));
                let tuple = memory::within(self.context, || {
                    pg_sys::index_form_tuple(
                        self.index.rel.shape(),
                        datums.as_mut_ptr(),
                        nulls.as_mut_ptr(),
                    )
                });
                self.shared.xs_itup = self.keep(4, tuple);
            }
        }
    }

    unsafe fn keep(&mut self, place: usize, tuple: IndexTuple) -> IndexTuple {
        let replaced = std::mem::replace(&mut self.copies[place], tuple);
        if !replaced.is_null() {
            // SAFETY: it was this scan's own.
            unsafe { pg_sys::pfree(replaced.cast()) };
        }
        tuple
    }

    /// The positions, with index tuples that outlast the movement of their scans.
    unsafe fn copied(&mut self, mut positions: [Position; 2], first_copy: usize) -> [Position; 2] {
        for (side, position) in positions.iter_mut().enumerate() {
            if let Position::At(head) = position {
                // SAFETY: a head's tuple is live, if its scan returns any.
                unsafe {
                    let copy = memory::within(self.context, || match head.index_tuple.is_null() {
                        true => pg_sys::palloc0(size_of::<pg_sys::IndexTupleData>()).cast(),
                        false => pg_sys::CopyIndexTuple(head.index_tuple),
                    });
                    head.index_tuple = self.keep(first_copy + side, copy);
                }
            }
        }
        positions
    }

    unsafe fn on_unfinished_sides(
        &mut self,
        on_scan: unsafe extern "C-unwind" fn(IndexScanDesc),
        on_list: fn(&mut Listed),
    ) {
        let [main, branch] = self.positions.map(|position| !matches!(position, Position::Done));
        // SAFETY: the inner scans are live.
        unsafe {
            if main {
                on_scan(self.main);
            }
            match self.branch {
                BranchRows::Twin(twin) if branch => on_scan(twin),
                BranchRows::Listed(listed) if branch => on_list(&mut *listed),
                _ => {}
            }
        }
    }
}
