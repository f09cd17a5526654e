//! Writes and row locks in a branch.
//!
//! All of them go to the twin through heap's own functions, so waiting, EvalPlanQual, multixacts and SKIP LOCKED
//! work as they do on main. For a row of main's they go to its anchor.

mod insert;
pub mod shadow;

use super::patch::heap;
use super::table::{self, LastWrite, Table};
use super::tid::{self, Address};
use super::{anchor, fetch, steering};
use crate::branch::errors::unsupported;
use crate::branch::log::recorder;
use crate::branch::storage::{Storage, Store, Tag};
use crate::branch::touched::Touch;
use crate::pg::compat::{self, UpdateIndexes};
use crate::pg::memory::Scratch;
use crate::pg::tuple::{self, OwnedSlot, Row, Slot, Tid, View};
use crate::pg::value::Value;
use crate::pg::{Code, Error, boundary, heap as heaps};
use pgrx::pg_sys::{
    self, CommandId, ItemPointer, LockTupleMode, LockWaitPolicy, Relation, Snapshot,
};
use pgrx::pg_sys::{TM_FailureData, TM_Result, TupleTableSlot};
use std::ptr::null_mut;
use std::rc::Rc;

pub fn wrap(heap: pg_sys::TableAmRoutine) -> pg_sys::TableAmRoutine {
    pg_sys::TableAmRoutine {
        tuple_insert: Some(insert::one),
        multi_insert: Some(insert::many),
        tuple_insert_speculative: Some(insert::speculatively),
        tuple_complete_speculative: Some(insert::complete_speculation),
        tuple_update: Some(update),
        tuple_delete: Some(delete),
        tuple_lock: Some(lock),
        ..heap
    }
}

/// What each write has at hand. All that it allocates is freed with it.
struct Writer {
    table: &'static Table,
    storage: Rc<Storage>,
    twin: Relation,
}

unsafe fn writing<T>(
    relation: Relation,
    touch: Option<Touch>,
    body: impl FnOnce(&Writer) -> T,
) -> T {
    boundary(|| {
        // SAFETY: the caller is a wrapper that was called for this relation.
        let table = unsafe { table::of(relation) };
        Scratch::new().keep(|| {
            let storage = table.storage_for(touch);
            body(&Writer { table, twin: storage.heap(Store::Twin).table.raw(), storage })
        })
    })
}

/// The row version that an update or a delete starts from.
pub struct OldRow {
    pub row: Row,
    /// `None` for a row of main's.
    pub tag: Option<Tag>,
    _slot: OwnedSlot,
}

pub fn old_row(table: &Table, storage: &Storage, address: Address) -> OldRow {
    let (source, tid) = match address {
        Address::Main(tid) => (*table.rel, tid),
        Address::Twin(tid) => (*storage.heap(Store::Twin).table, tid),
    };
    let (slot, is_mains) = (OwnedSlot::new(source), source == *table.rel);
    let found = heaps::fetch(source, tid, &slot).expect("a row that the statement has seen");
    OldRow {
        row: if is_mains { storage.row_of(found, 0) } else { storage.unpack(found) },
        tag: (!is_mains).then(|| Tag::of(found)),
        _slot: slot,
    }
}

pub fn refuse_without_key(storage: &Storage, old: &OldRow) {
    if old.tag.is_none() && !storage.has_key() {
        unsupported(&format!(
            "changing main's rows of {}, which has no key,",
            storage.table.name()
        ))
        .hint("Give the table a primary key, or a unique index on NOT NULL columns.")
        .raise();
    }
}

/// The row in the executor's slot, and the same as a row and a tuple of the twin.
struct NewRow {
    row: Row,
    tag: Tag,
    stored: Row,
    tuple: pg_sys::HeapTuple,
}

impl Writer {
    /// The twin's row that stands for the row at this address.
    fn target(&self, address: Address, row: &[Value]) -> pg_sys::ItemPointerData {
        let Address::Twin(tid) = address else {
            return anchor::provide(self.table, &self.storage, row).into();
        };
        tid.into()
    }

    unsafe fn new_row(
        &self,
        slot: *mut TupleTableSlot,
        number: i64,
        old: Option<&[Value]>,
    ) -> NewRow {
        // SAFETY: the caller passes a slot of the table. It gets a tuple first, which moves its values.
        let row = unsafe {
            pg_sys::ExecMaterializeSlot(slot);
            self.storage.row_of(Slot::from_raw(slot), number)
        };
        let mut tag = recorder::tag_for(&self.storage, self.table.content, old, &row);
        if old.is_none() {
            tag.is_created = shadow::is_its_own(self.table, &self.storage, tag, &row);
        }
        let stored = self.storage.pack(Store::Twin, tag, &row);
        let tuple = tuple::form(*self.storage.heap(Store::Twin).table, &stored);
        NewRow { row, tag, stored, tuple }
    }

    /// Tells the executor where the row went, and sees to what its index entries will not.
    unsafe fn stored(
        &self,
        slot: *mut TupleTableSlot,
        NewRow { row, stored, tuple, .. }: &NewRow,
        last: LastWrite,
    ) {
        tid::refuse_if_too_large(self.table.rel.oid(), last.tid.block + 1);
        // SAFETY: the slot was materialized, so a heap tuple in it is its own.
        unsafe {
            if (*(*slot).tts_ops).get_heap_tuple.is_some() {
                fetch::adopt_header(
                    pg_sys::ExecFetchSlotHeapTuple(slot, true, null_mut()),
                    *tuple,
                    self.table.rel.oid(),
                );
            }
            ((*slot).tts_tid, (*slot).tts_tableOid) =
                (tid::in_twin(last.tid), self.table.rel.oid());
        }
        if !last.heap_only && !self.table.key_index_is_served() {
            self.storage.heap(Store::Twin).add_to_index(stored, last.tid);
        }
        self.table.last_write.set(Some(last));
        self.note_address(row, Some(last.tid));
    }

    fn note_address(&self, row: &[Value], tid: Option<Tid>) {
        if !self.storage.has_key() {
            steering::note_address(
                self.table,
                self.storage.number(row),
                tid.map(|tid| tid::in_twin(tid).into()),
            );
        }
    }

    fn differs(&self, positions: Option<&[usize]>, old: &[Value], new: &[Value]) -> bool {
        let mut columns = self.storage.columns().iter().filter(|column| {
            positions.is_none_or(|positions| positions.contains(&column.position))
        });
        columns.any(|column| !column.same_bytes(old[column.position], new[column.position]))
    }
}

/// The executor may follow the address of a row's next version.
unsafe fn report(outcome: TM_Result::Type, failure: *mut TM_FailureData) -> TM_Result::Type {
    if [TM_Result::TM_SelfModified, TM_Result::TM_Updated, TM_Result::TM_Deleted].contains(&outcome)
    {
        // SAFETY: heap has filled it in.
        unsafe { (*failure).ctid = tid::in_twin((*failure).ctid) };
    }
    outcome
}

unsafe extern "C-unwind" fn update(
    relation: Relation,
    pointer: ItemPointer,
    slot: *mut TupleTableSlot,
    command: CommandId,
    _: Snapshot,
    crosscheck: Snapshot,
    wait: bool,
    failure: *mut TM_FailureData,
    mode: *mut LockTupleMode::Type,
    update_indexes: *mut UpdateIndexes,
) -> TM_Result::Type {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        writing(relation, Some(Touch::Written), |writer| {
            let Writer { table, storage, twin } = writer;
            let old = old_row(table, storage, (*pointer).into());
            refuse_without_key(storage, &old);
            let (mut target, new) = (
                writer.target((*pointer).into(), &old.row),
                writer.new_row(slot, storage.number(&old.row), Some(&old.row)),
            );
            let mut outcome = TM_Result::TM_Ok;
            // The twin has no unique index, from which heap would tell that foreign keys must wait for this update.
            let changes_key =
                writer.differs(Some(&storage.layout.referenceable), &old.row, &new.row);
            if changes_key {
                let policy =
                    if wait { LockWaitPolicy::LockWaitBlock } else { LockWaitPolicy::LockWaitSkip };
                let locked = storage.slot(Store::Twin);
                outcome = pg_sys::table_tuple_lock(
                    *twin,
                    &mut target,
                    View::now().raw(),
                    locked.raw(),
                    command,
                    LockTupleMode::LockTupleExclusive,
                    policy,
                    0,
                    failure,
                );
            }
            if outcome == TM_Result::TM_Ok {
                outcome = compat::heap_update(
                    *twin,
                    (&mut target, new.tuple),
                    (command, crosscheck, wait),
                    failure,
                    mode,
                );
            }
            if changes_key {
                *mode = LockTupleMode::LockTupleExclusive;
            }
            *update_indexes = compat::update_indexes(false);
            if outcome == TM_Result::TM_Ok {
                let heap_only = pg_sys::htup::HeapTupleHeaderIsHeapOnly((*new.tuple).t_data);
                // Heap knows only the twin's indexes. One without a twin has its constraint checked all the same.
                let mut needs_entries = !heap_only;
                for index in table.indexes() {
                    let definition = index.rel.definition();
                    let is_changed = (definition.indisunique || definition.indisexclusion)
                        && (!heap_only || index.twin(storage).is_none())
                        && writer.differs(index.columns(), &old.row, &new.row);
                    index.unchanged.set(!is_changed);
                    needs_entries |= is_changed;
                }
                *update_indexes = compat::update_indexes(needs_entries);
                writer.stored(
                    slot,
                    &new,
                    LastWrite {
                        tid: (*new.tuple).t_self.into(),
                        is_update: true,
                        speculative: false,
                        heap_only,
                        key_is_free: false,
                        is_created: false,
                    },
                );
                recorder::wrote(storage, Some(&old.row), Some((new.tag, &new.row)));
                shadow::replaced(writer.table, &writer.storage, &old);
            }
            report(outcome, failure)
        })
    }
}

unsafe extern "C-unwind" fn delete(
    relation: Relation,
    pointer: ItemPointer,
    command: CommandId,
    _: Snapshot,
    crosscheck: Snapshot,
    wait: bool,
    failure: *mut TM_FailureData,
    moving: bool,
) -> TM_Result::Type {
    // SAFETY: Postgres passes what heap's method takes.
    unsafe {
        writing(relation, Some(Touch::Written), |writer| {
            let old = old_row(writer.table, &writer.storage, (*pointer).into());
            refuse_without_key(&writer.storage, &old);
            let outcome = pg_sys::heap_delete(
                writer.twin,
                &mut writer.target((*pointer).into(), &old.row),
                command,
                crosscheck,
                wait,
                failure,
                moving,
            );
            if outcome == TM_Result::TM_Ok {
                if moving {
                    recorder::moved_out(&writer.storage, &old.row)
                } else {
                    recorder::wrote(&writer.storage, Some(&old.row), None)
                }
                shadow::replaced(writer.table, &writer.storage, &old);
                writer.note_address(&old.row, None);
            }
            report(outcome, failure)
        })
    }
}

unsafe extern "C-unwind" fn lock(
    relation: Relation,
    pointer: ItemPointer,
    snapshot: Snapshot,
    slot: *mut TupleTableSlot,
    command: CommandId,
    mode: LockTupleMode::Type,
    policy: LockWaitPolicy::Type,
    flags: u8,
    failure: *mut TM_FailureData,
) -> TM_Result::Type {
    // SAFETY: Postgres passes what heap's method takes. The address may be the slot's own, so it is read first.
    unsafe {
        let address = Address::from(*pointer);
        if let Address::Main(tid) = address {
            heap!(tuple_fetch_row_version)(
                relation,
                &mut tid.into(),
                View::any_version().raw(),
                slot,
            );
        }
        writing(relation, Some(Touch::Read), |writer| {
            let Writer { table, storage, twin } = writer;
            let mut target = match address {
                Address::Twin(tid) => tid.into(),
                Address::Main(_) if storage.has_key() => {
                    anchor::provide(table, storage, &storage.row_of(Slot::from_raw(slot), 0)).into()
                }
                // No one in the branch can change this row, so there is nothing to wait for.
                Address::Main(_) => {
                    (*failure).traversed = false;
                    return TM_Result::TM_Ok;
                }
            };
            // Heap's own error would name the twin.
            let fails = policy == LockWaitPolicy::LockWaitError;
            let (locked, policy) = (
                storage.slot(Store::Twin),
                if fails { LockWaitPolicy::LockWaitSkip } else { policy },
            );
            let outcome = pg_sys::table_tuple_lock(
                *twin,
                &mut target,
                snapshot,
                locked.raw(),
                command,
                mode,
                policy,
                flags,
                failure,
            );
            if fails && outcome == TM_Result::TM_WouldBlock {
                Error::new(
                    Code::LOCK_NOT_AVAILABLE,
                    format!("could not obtain lock on row in relation \"{}\"", table.rel.name()),
                )
                .raise();
            }
            if (*locked.raw()).tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 == 0
                && fetch::is_branch_row(table, *locked)
            {
                fetch::show(storage, *locked, slot);
                *pointer = tid::in_twin(target);
            }
            report(outcome, failure)
        })
    }
}
