//! Rows in memory, their addresses, and the snapshots that see them.

use super::Datum;
use super::backend::Local;
use super::relation::Rel;
use super::value::{FromSql, Value};
use pgrx::pg_sys::{self, ItemPointerData};
use std::cell::{Cell, UnsafeCell};

// Unguarded, as they run for each row and fail only for a column that is not there.
unsafe extern "C-unwind" {
    fn TransactionIdPrecedes(a: pg_sys::TransactionId, b: pg_sys::TransactionId) -> bool;
    fn slot_getsomeattrs_int(slot: *mut pg_sys::TupleTableSlot, count: std::ffi::c_int);
}

/// A value for each column of a row type, dropped ones included.
pub type Row = Vec<Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tid {
    pub block: u32,
    pub offset: u16,
}

impl From<ItemPointerData> for Tid {
    #[inline]
    fn from(pointer: ItemPointerData) -> Self {
        Self {
            block: u32::from(pointer.ip_blkid.bi_hi) << 16 | u32::from(pointer.ip_blkid.bi_lo),
            offset: pointer.ip_posid,
        }
    }
}

impl From<Tid> for ItemPointerData {
    #[inline]
    fn from(tid: Tid) -> Self {
        Self {
            ip_blkid: pg_sys::BlockIdData {
                bi_hi: (tid.block >> 16) as u16,
                bi_lo: tid.block as u16,
            },
            ip_posid: tid.offset,
        }
    }
}

impl FromSql for Tid {
    unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: the caller's promise.
        unsafe { *datum.cast_mut_ptr::<ItemPointerData>() }.into()
    }
}

/// A slot that someone else owns. What is read from it lives until it is filled again.
#[derive(Clone, Copy)]
pub struct Slot(*mut pg_sys::TupleTableSlot);

impl Slot {
    /// # Safety
    /// The slot outlives the result.
    pub unsafe fn from_raw(slot: *mut pg_sys::TupleTableSlot) -> Self {
        Self(slot)
    }

    pub fn raw(self) -> *mut pg_sys::TupleTableSlot {
        self.0
    }

    #[inline]
    pub fn get(self, position: usize) -> Value {
        // SAFETY: Postgres checks the position while it deforms the tuple that far.
        unsafe {
            if ((*self.0).tts_nvalid as usize) <= position {
                slot_getsomeattrs_int(self.0, position as i32 + 1);
            }
            (!*(*self.0).tts_isnull.add(position)).then(|| *(*self.0).tts_values.add(position))
        }
    }

    /// `T` must stand for the column's SQL type, and be an `Option` if it can be NULL.
    #[inline]
    pub fn read<T: FromSql>(self, position: usize) -> T {
        // SAFETY: the caller names the type of one of ramal's own columns.
        unsafe { T::from_sql(self.get(position)) }.expect("a column that is not NULL")
    }

    /// What is at this offset in a heap's row, read without taking the row apart.
    #[inline]
    pub fn bytes_at<const COUNT: usize>(self, offset: usize) -> [u8; COUNT] {
        // SAFETY: the slot is checked to be a heap's, and the bytes to be within its tuple.
        unsafe {
            assert!((*self.0).tts_ops == &raw const pg_sys::TTSOpsBufferHeapTuple);
            let tuple = (*self.0.cast::<pg_sys::HeapTupleTableSlot>())
                .tuple
                .as_ref()
                .expect("a stored row");
            let start = usize::from((*tuple.t_data).t_hoff) + offset;
            assert!(start + COUNT <= tuple.t_len as usize);
            tuple.t_data.byte_add(start).cast::<[u8; COUNT]>().read()
        }
    }

    /// Leaves room for one more value.
    pub fn row(self) -> Row {
        // SAFETY: a slot has its descriptor.
        let width = unsafe { (*(*self.0).tts_tupleDescriptor).natts as usize };
        let mut row = Vec::with_capacity(width + 1);
        if width > 0 {
            self.get(width - 1);
        }
        row.extend((0..width).map(|position| self.get(position)));
        row
    }

    pub fn tid(self) -> Tid {
        // SAFETY: the slot is live.
        unsafe { (*self.0).tts_tid.into() }
    }

    pub fn is_written_by_me(self) -> bool {
        // SAFETY: reads the backend's state.
        unsafe { pg_sys::TransactionIdIsCurrentTransactionId(self.writer()) }
    }

    /// For the row of a heap, whatever became of that transaction.
    pub fn was_locked_or_replaced(self) -> bool {
        // SAFETY: a stored row's header has its transactions.
        unsafe { (*self.header()).t_choice.t_heap.t_xmax != pg_sys::InvalidTransactionId }
    }

    /// The transaction that wrote the row of a heap.
    pub fn writer(self) -> pg_sys::TransactionId {
        // SAFETY: the header lives as long as the slot's row.
        unsafe { pg_sys::htup::HeapTupleHeaderGetXmin(self.header()) }
    }

    fn header(self) -> pg_sys::HeapTupleHeader {
        // SAFETY: a heap's slot holds a heap tuple.
        unsafe { (*pg_sys::ExecFetchSlotHeapTuple(self.0, false, std::ptr::null_mut())).t_data }
    }
}

/// A slot for the rows of a table.
pub struct OwnedSlot(Slot);

impl OwnedSlot {
    pub fn new(table: Rel) -> Self {
        // SAFETY: the table is open.
        Self(Slot(unsafe { pg_sys::table_slot_create(table.raw(), std::ptr::null_mut()) }))
    }

    pub fn store(&self, table: Rel, row: &[Value]) -> Slot {
        // SAFETY: the slot copies the tuple and frees it.
        unsafe { pg_sys::ExecForceStoreHeapTuple(form(table, row), self.0.0, true) };
        self.0
    }
}

impl std::ops::Deref for OwnedSlot {
    type Target = Slot;
    fn deref(&self) -> &Slot {
        &self.0
    }
}

impl Drop for OwnedSlot {
    fn drop(&mut self) {
        // After an error, its resource owner gives back its pins.
        if !std::thread::panicking() {
            // SAFETY: made in `new`, and dropped only here.
            unsafe { pg_sys::ExecDropSingleTupleTableSlot(self.0.0) }
        }
    }
}

/// A tuple of the table's row type, in the current memory context. Values past its width are ignored.
pub fn form(table: Rel, row: &[Value]) -> pg_sys::HeapTuple {
    /// Kept between calls, as each write forms several tuples.
    static BUFFERS: Local<Cell<(Vec<Datum>, Vec<bool>)>> = Local::cell((Vec::new(), Vec::new()));
    let ((mut datums, mut nulls), row) = (BUFFERS.take(), &row[..table.width()]);
    datums.clear();
    datums.extend(row.iter().map(|value| value.unwrap_or(Datum::null())));
    nulls.clear();
    nulls.extend(row.iter().map(Option::is_none));
    // SAFETY: there is a value for each column.
    let tuple =
        unsafe { pg_sys::heap_form_tuple(table.shape(), datums.as_mut_ptr(), nulls.as_mut_ptr()) };
    BUFFERS.set((datums, nulls));
    tuple
}

/// Like [`form`], with no value left in a TOAST table.
pub fn form_flat(table: Rel, row: &[Value]) -> pg_sys::HeapTuple {
    let mut row = row.to_vec();
    for column in table.columns() {
        let value = &mut row[column.position];
        if column.is_out_of_line(*value) {
            // SAFETY: the value is of variable length.
            *value =
                value.map(|datum| unsafe { pg_sys::detoast_attr(datum.cast_mut_ptr()) }.into());
        }
    }
    form(table, &row)
}

/// A row that outlives the slot and the memory context that it came from.
pub struct KeptRow {
    row: Row,
    _bytes: Vec<u64>,
}

impl KeptRow {
    /// Values past the table's width must be passed by value.
    pub fn new(table: Rel, row: &[Value]) -> Self {
        let width = table.width();
        let (mut datums, mut nulls) = (vec![Datum::null(); width], vec![false; width]);
        // SAFETY: the copy has the tuple's length and alignment, and the datums point into it.
        let bytes = unsafe {
            let formed = form(table, row);
            let length = (*formed).t_len as usize;
            let mut bytes = vec![0_u64; length.div_ceil(8)];
            bytes
                .as_mut_ptr()
                .cast::<u8>()
                .copy_from_nonoverlapping((*formed).t_data.cast(), length);
            let mut copy = pg_sys::HeapTupleData { t_data: bytes.as_mut_ptr().cast(), ..*formed };
            pg_sys::heap_freetuple(formed);
            pg_sys::heap_deform_tuple(
                &mut copy,
                table.shape(),
                datums.as_mut_ptr(),
                nulls.as_mut_ptr(),
            );
            bytes
        };
        let kept = datums.into_iter().zip(nulls).map(|(datum, null)| (!null).then_some(datum));
        Self { row: kept.chain(row[width..].iter().copied()).collect(), _bytes: bytes }
    }
}

impl std::ops::Deref for KeptRow {
    type Target = [Value];
    fn deref(&self) -> &[Value] {
        &self.row
    }
}

#[inline]
pub fn precedes(a: pg_sys::TransactionId, b: pg_sys::TransactionId) -> bool {
    // SAFETY: only compares.
    unsafe { TransactionIdPrecedes(a, b) }
}

/// Which row versions a scan returns.
#[derive(Clone, Copy, PartialEq)]
pub struct View(pg_sys::Snapshot);

impl View {
    /// # Safety
    /// The snapshot outlives the result.
    pub unsafe fn from_raw(snapshot: pg_sys::Snapshot) -> Self {
        Self(snapshot)
    }

    /// All that is committed at the instant that a row is read, and this transaction's own writes.
    pub fn now() -> Self {
        Self(&raw mut pg_sys::SnapshotSelfData)
    }

    /// That of the running statement, if it has one. Valid while that statement runs.
    pub fn active() -> Option<Self> {
        // SAFETY: reads the backend's state.
        unsafe { pg_sys::ActiveSnapshotSet().then(|| Self(pg_sys::GetActiveSnapshot())) }
    }

    pub fn any_version() -> Self {
        Self(&raw mut pg_sys::SnapshotAnyData)
    }

    pub fn raw(self) -> pg_sys::Snapshot {
        self.0
    }

    /// Whether it holds still, as a query's does.
    #[inline]
    pub fn is_mvcc(self) -> bool {
        // SAFETY: the snapshot is live.
        unsafe { (*self.0).snapshot_type == pg_sys::SnapshotType::SNAPSHOT_MVCC }
    }

    #[inline]
    pub fn takes_predicate_locks(self) -> bool {
        super::backend::is_serializable() && self.is_mvcc()
    }

    /// Whether this committed transaction, and every earlier one, had ended when the snapshot was taken.
    #[inline]
    pub fn is_past(self, transaction: pg_sys::TransactionId) -> bool {
        // SAFETY: the snapshot is live.
        !self.is_mvcc() || precedes(transaction, unsafe { (*self.0).xmin })
    }

    /// Whether the transaction had not yet committed when this snapshot was taken.
    pub fn predates(self, transaction: pg_sys::TransactionId) -> bool {
        // SAFETY: the snapshot is live.
        unsafe {
            self.is_mvcc()
                && pg_sys::TransactionIdIsNormal(transaction)
                && !pg_sys::TransactionIdIsCurrentTransactionId(transaction)
                && pg_sys::XidInMVCCSnapshot(transaction, self.0)
        }
    }
}

/// A snapshot that also sees what other transactions are writing, and says so.
pub struct Dirty(UnsafeCell<pg_sys::SnapshotData>);

impl Dirty {
    pub fn new() -> Self {
        let snapshot_type = pg_sys::SnapshotType::SNAPSHOT_DIRTY;
        Self(pg_sys::SnapshotData { snapshot_type, ..Default::default() }.into())
    }

    /// Valid until `self` moves.
    pub fn view(&self) -> View {
        View(self.0.get())
    }

    /// The other transaction that is inserting the row that was found last.
    pub fn inserter(&self) -> Option<pg_sys::TransactionId> {
        // SAFETY: Postgres writes it only during a call.
        Some(unsafe { (*self.0.get()).xmin }).filter(|&id| id != pg_sys::InvalidTransactionId)
    }
}

/// A snapshot that holds still until it is dropped.
pub struct Snapshot(View);

impl Snapshot {
    /// All that is committed now, at any isolation level.
    pub fn latest() -> Self {
        // SAFETY: registering copies it.
        Self(View(unsafe { pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot()) }))
    }

    /// What the transaction's next statement would see.
    pub fn next_statement() -> Self {
        super::backend::next_command();
        // SAFETY: registering copies it.
        Self(View(unsafe { pg_sys::RegisterSnapshot(pg_sys::GetTransactionSnapshot()) }))
    }

    pub fn view(&self) -> View {
        self.0
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: registered once, under the resource owner that is current again.
            unsafe { pg_sys::UnregisterSnapshot(self.0.0) }
        }
    }
}

/// Between the transactions of a concurrent DDL statement there is no snapshot, and TOAST needs one.
pub fn with_active_snapshot<T>(body: impl FnOnce() -> T) -> T {
    // SAFETY: pushed and popped in turn; an abort pops it too.
    unsafe {
        pg_sys::PushActiveSnapshot(pg_sys::GetLatestSnapshot());
        let result = body();
        pg_sys::PopActiveSnapshot();
        result
    }
}
