//! Returning the rows of a scan's two sides in the index's order.

use super::{BranchRows, Head, Merged, Position};
use crate::branch::overlay::listed::Listed;
use crate::branch::overlay::{fetch, tid};
use crate::pg::tuple::Tid;
use crate::pg::value::{Value, split};
use crate::pg::{heap, memory};
use pgrx::pg_sys::{self, IndexScanDesc, IndexTuple, ScanDirection};
use std::cmp::Ordering;

const MAIN: usize = 0;
const BRANCH: usize = 1;

impl Merged {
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
    pub(super) unsafe fn next(&mut self, direction: ScanDirection::Type) -> bool {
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
    pub(super) unsafe fn copied(
        &mut self,
        mut positions: [Position; 2],
        first_copy: usize,
    ) -> [Position; 2] {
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

    pub(super) unsafe fn on_unfinished_sides(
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
