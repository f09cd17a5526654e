//! The only code that changes a relcache entry: its access methods, and its triggers.

use super::{bitmap, fetch, index_insert, index_scan, observe, table_scan, write};
use crate::pg::backend::{Local, empty_map};
use crate::pg::relation::Rel;
use crate::pg::{Oid, faults, memory};
use pgrx::pg_sys::{self, IndexAmRoutine, TableAmRoutine, Trigger};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::ffi::CStr;

pub const FIRST_TRIGGER: &CStr = c"ramal: first";
const LAST_TRIGGER: &CStr = c"ramal: last";

/// Heap's own, then the branch's wrapper, then the replay's.
static METHODS: Local<Cell<Option<&[TableAmRoutine; 3]>>> = Local::cell(None);

#[inline]
fn methods() -> &'static [TableAmRoutine; 3] {
    METHODS.get().unwrap_or_else(|| {
        // SAFETY: heap's routine is a constant.
        let heap = unsafe { *pg_sys::GetHeapamTableAmRoutine() };
        let branch = [table_scan::wrap, bitmap::wrap, fetch::wrap, write::wrap]
            .iter()
            .fold(heap, |methods, wrap| wrap(methods));
        let methods = &*Box::leak(Box::new([heap, branch, observe::wrap(heap)]));
        METHODS.set(Some(methods));
        methods
    })
}

/// One of heap's own methods, to call without a guard.
macro_rules! heap {
    ($method:ident) => {
        $crate::branch::overlay::patch::heap_methods().$method.expect("a method that heap has")
    };
}
pub(super) use heap;

#[inline]
pub fn heap_methods() -> &'static TableAmRoutine {
    &methods()[0]
}

pub fn is_heap(table: Rel) -> bool {
    table.access_method() == pg_sys::HEAP_TABLE_AM_OID
}

/// Can be repeated, and reads no catalog, so that an invalidation callback may call it.
pub fn apply(table: Rel, observing: bool, capture: Oid) {
    if faults::switched_on("no_patch") {
        return;
    }
    // SAFETY: the entry is pinned, and the methods live as long as the process.
    unsafe {
        if !table.is_view() {
            (*table.raw()).rd_tableam = &methods()[1 + usize::from(observing)];
        }
        if let Some(triggers) =
            (*table.raw()).trigdesc.as_mut().filter(|triggers| !has_ours(triggers))
        {
            add_triggers(triggers, table.is_partition(), capture);
        }
    }
}

pub fn remove(table: Rel) {
    // SAFETY: the entry is pinned. The names were allocated in `add_triggers`.
    unsafe {
        if !table.is_view() {
            (*table.raw()).rd_tableam = pg_sys::GetHeapamTableAmRoutine();
        }
        let Some(triggers) = (*table.raw()).trigdesc.as_mut().filter(|triggers| has_ours(triggers))
        else {
            return;
        };
        let all = std::slice::from_raw_parts_mut(triggers.triggers, triggers.numtriggers as usize);
        [all[0], all[all.len() - 1]].iter().for_each(|ours| pg_sys::pfree(ours.tgname.cast()));
        all.copy_within(1.., 0);
        triggers.numtriggers -= 2;
        let before_update = (pg_sys::TRIGGER_TYPE_ROW
            | pg_sys::TRIGGER_TYPE_BEFORE
            | pg_sys::TRIGGER_TYPE_UPDATE) as i16;
        triggers.trig_update_before_row = all[..all.len() - 2]
            .iter()
            .any(|trigger| trigger.tgtype & before_update == before_update);
    }
}

unsafe fn has_ours(triggers: &pg_sys::TriggerDesc) -> bool {
    // SAFETY: a descriptor has at least one trigger.
    unsafe { (*triggers.triggers).tgoid == Oid::INVALID }
}

/// Puts a trigger of ramal's on each side of the BEFORE row triggers, or in front of the INSTEAD OF ones.
unsafe fn add_triggers(triggers: &mut pg_sys::TriggerDesc, is_partition: bool, capture: Oid) {
    // An update that moves a row fires the delete triggers, which must find the update already under way.
    triggers.trig_update_before_row |= is_partition && triggers.trig_delete_before_row;
    let events = |insert: bool, update: bool, delete: bool| {
        let all = [
            (insert, pg_sys::TRIGGER_TYPE_INSERT),
            (update, pg_sys::TRIGGER_TYPE_UPDATE),
            (delete, pg_sys::TRIGGER_TYPE_DELETE),
        ];
        all.iter().filter(|(has, _)| *has).map(|(_, event)| event).sum::<u32>()
    };
    let before = events(
        triggers.trig_insert_before_row,
        triggers.trig_update_before_row,
        triggers.trig_delete_before_row,
    );
    let instead = events(
        triggers.trig_insert_instead_row,
        triggers.trig_update_instead_row,
        triggers.trig_delete_instead_row,
    );
    let (first, last) = match (before, instead) {
        (0, 0) => return,
        (_, 0) => (pg_sys::TRIGGER_TYPE_BEFORE | before, pg_sys::TRIGGER_TYPE_BEFORE | before),
        _ => (pg_sys::TRIGGER_TYPE_INSTEAD | instead, 0),
    };
    // SAFETY: the array and the names are allocated as the relcache expects when it frees them.
    unsafe {
        let trigger = |name: &CStr, kind: u32| Trigger {
            tgname: memory::within(pg_sys::CacheMemoryContext, || pg_sys::pstrdup(name.as_ptr())),
            tgfoid: capture,
            tgtype: (pg_sys::TRIGGER_TYPE_ROW | kind) as i16,
            tgenabled: pg_sys::TRIGGER_FIRES_ALWAYS as _,
            tgisinternal: true,
            ..Default::default()
        };
        let (first, last, count) = (
            trigger(FIRST_TRIGGER, first),
            trigger(LAST_TRIGGER, last),
            triggers.numtriggers as usize,
        );
        let all = pg_sys::repalloc(triggers.triggers.cast(), (count + 2) * size_of::<Trigger>())
            .cast::<Trigger>();
        all.copy_to(all.add(1), count);
        all.write(first);
        all.add(count + 1).write(last);
        (triggers.triggers, triggers.numtriggers) = (all, triggers.numtriggers + 2);
    }
}

/// The wrapper of an index access method, with the method behind it.
#[repr(C)]
struct IndexMethods {
    wrapper: IndexAmRoutine,
    original: IndexAmRoutine,
}

/// Returns what [`remove_from_index`] needs. An open index keeps its methods when its entry is reloaded.
pub fn apply_to_index(index: Rel) -> *mut IndexAmRoutine {
    static WRAPPERS: Local<RefCell<FxHashMap<Oid, &'static IndexMethods>>> =
        Local::new(empty_map());
    // SAFETY: the entry is pinned, and the wrapper lives as long as the process.
    unsafe {
        let own = (*index.raw()).rd_indam;
        let methods =
            *WRAPPERS.borrow_mut().entry((*index.raw()).rd_amhandler).or_insert_with(|| {
                Box::leak(Box::new(IndexMethods {
                    wrapper: index_insert::wrap(index_scan::wrap(*own)),
                    original: *own,
                }))
            });
        if !faults::switched_on("no_index_patch") {
            (*index.raw()).rd_indam = std::ptr::from_ref(methods).cast_mut().cast();
        }
        own
    }
}

/// # Safety
/// `own` is what [`apply_to_index`] returned for this index, which has stayed pinned.
pub unsafe fn remove_from_index(index: Rel, own: *mut IndexAmRoutine) {
    // SAFETY: the caller's promise.
    unsafe { (*index.raw()).rd_indam = own };
}

/// # Safety
/// The index is patched.
#[inline]
pub unsafe fn original_methods(index: pg_sys::Relation) -> &'static IndexAmRoutine {
    // SAFETY: the wrapper is the first field.
    unsafe { &(*(*index).rd_indam.cast::<IndexMethods>()).original }
}
