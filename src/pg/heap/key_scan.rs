//! Finding rows by a unique key, without the index where another way is shorter.

use super::{Scan, compare_keys};
use crate::pg::memory;
use crate::pg::relation::Rel;
use crate::pg::tuple::{Slot, Tid, View};
use crate::pg::value::Value;
use pgrx::pg_sys;

/// Keys often come in the order of the heap, so it tries the last row's neighbour first.
pub struct KeyScan {
    scan: Scan,
    positions: Vec<usize>,
    last: Option<Tid>,
    /// The last two rows were neighbours.
    is_in_order: bool,
    may_guess: bool,
}

impl KeyScan {
    pub fn new(table: Rel, index: Rel, view: View) -> Self {
        Self {
            scan: Scan::new(table, index, view),
            positions: index
                .key_positions()
                .into_iter()
                .map(|at| at.expect("a plain key"))
                .collect(),
            last: None,
            is_in_order: false,
            // A wrong guess would count as a read.
            may_guess: index.definition().indimmediate && !view.takes_predicate_locks(),
        }
    }

    pub fn find(&mut self, key: &[Value]) -> Option<Slot> {
        let neighbour = self.last.map(|last| Tid { offset: last.offset + 1, ..last });
        let guessed = neighbour.filter(|_| self.is_in_order).and_then(|tid| self.row_at(tid, key));
        let found = guessed.or_else(|| self.scan.find(key, |_| true));
        self.last = found.map(Slot::tid);
        self.is_in_order = self.may_guess && self.last == neighbour;
        found
    }

    /// The row's newest version, if it still has this key. `earlier` is a version that this transaction wrote.
    pub fn find_after(&mut self, earlier: Tid, key: &[Value]) -> Option<Slot> {
        let mut newest = earlier.into();
        // SAFETY: the scan is live, and the access method checks the address before it follows it.
        let is_valid = unsafe {
            let versions = pg_sys::table_beginscan_tid(self.scan.table.raw(), self.scan.view.raw());
            let is_valid = pg_sys::table_tuple_tid_valid(versions, &mut newest);
            if is_valid {
                pg_sys::table_tuple_get_latest_tid(versions, &mut newest);
            }
            pg_sys::table_endscan(versions);
            is_valid
        };
        is_valid.then(|| self.row_at(newest.into(), key))?
    }

    /// For a deferrable key, which can be there more than once.
    pub fn all(&mut self, key: &[Value]) -> impl Iterator<Item = Slot> {
        self.scan.seek(key);
        std::iter::from_fn(|| self.scan.forward())
    }

    fn row_at(&self, tid: Tid, key: &[Value]) -> Option<Slot> {
        let Scan { table, index, view, context, ref slot, .. } = self.scan;
        // SAFETY: the block is that of a row, and the access method checks the offset.
        let is_visible = memory::within(context, || unsafe {
            pg_sys::table_tuple_fetch_row_version(
                table.raw(),
                &mut tid.into(),
                view.raw(),
                slot.raw(),
            )
        });
        let pairs =
            self.positions.iter().map(|&position| slot.get(position)).zip(key.iter().copied());
        (is_visible && compare_keys(index, 0, pairs).is_eq()).then_some(**slot)
    }
}
