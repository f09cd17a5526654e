//! What differs between Postgres 15 and 18, behind one signature each.

use super::Oid;
use pgrx::pg_sys;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

/// # Safety
/// `position` is within the live descriptor.
pub unsafe fn attribute(
    shape: pg_sys::TupleDesc,
    position: usize,
) -> *mut pg_sys::FormData_pg_attribute {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        return (*shape).attrs.as_mut_ptr().add(position);
        #[cfg(feature = "pg18")]
        return pg_sys::TupleDescAttr(shape, position as c_int);
    }
}

pub fn has_new_files(relation: &pg_sys::RelationData) -> bool {
    #[cfg(feature = "pg15")]
    return relation.rd_firstRelfilenodeSubid != 0;
    #[cfg(not(feature = "pg15"))]
    return relation.rd_firstRelfilelocatorSubid != 0;
}

/// # Safety
/// As for `index_beginscan`.
pub unsafe fn begin_index_scan(
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    snapshot: pg_sys::Snapshot,
    keys: usize,
    orders: usize,
) -> pg_sys::IndexScanDesc {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        return pg_sys::index_beginscan(table, index, snapshot, keys as c_int, orders as c_int);
        #[cfg(feature = "pg18")]
        return pg_sys::index_beginscan(
            table,
            index,
            snapshot,
            null_mut(),
            keys as c_int,
            orders as c_int,
        );
    }
}

/// Gives a scan that an access method began directly what `index_beginscan` would have.
///
/// # Safety
/// Both scans are live.
pub unsafe fn inherit_scan(inner: pg_sys::IndexScanDesc, outer: pg_sys::IndexScanDesc) {
    // SAFETY: the caller's promise.
    unsafe {
        (*inner).xs_snapshot = (*outer).xs_snapshot;
        (*inner).xs_temp_snap = false;
        (*inner).parallel_scan = null_mut();
        #[cfg(feature = "pg18")]
        {
            (*inner).instrument = (*outer).instrument;
        }
    }
}

/// What a table access method tells the executor about index entries after an update.
#[cfg(feature = "pg15")]
pub type UpdateIndexes = bool;
#[cfg(not(feature = "pg15"))]
pub type UpdateIndexes = pg_sys::TU_UpdateIndexes::Type;

pub fn update_indexes(all: bool) -> UpdateIndexes {
    #[cfg(feature = "pg15")]
    return all;
    #[cfg(not(feature = "pg15"))]
    return if all { pg_sys::TU_UpdateIndexes::TU_All } else { pg_sys::TU_UpdateIndexes::TU_None };
}

/// # Safety
/// As for `heap_update`.
pub unsafe fn heap_update(
    table: pg_sys::Relation,
    (old, new): (pg_sys::ItemPointer, pg_sys::HeapTuple),
    (command, crosscheck, wait): (pg_sys::CommandId, pg_sys::Snapshot, bool),
    failure: *mut pg_sys::TM_FailureData,
    mode: *mut pg_sys::LockTupleMode::Type,
) -> pg_sys::TM_Result::Type {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::heap_update(table, old, new, command, crosscheck, wait, failure, mode);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::heap_update(
            table, old, new, command, crosscheck, wait, failure, mode, &mut 0,
        );
    }
}

/// # Safety
/// The slot holds a row of the open relation of `target`, whose indexes are open.
pub unsafe fn insert_index_entries(
    target: *mut pg_sys::ResultRelInfo,
    slot: *mut pg_sys::TupleTableSlot,
    state: *mut pg_sys::EState,
) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        pg_sys::ExecInsertIndexTuples(target, slot, state, false, false, null_mut(), null_mut());
        #[cfg(not(feature = "pg15"))]
        pg_sys::ExecInsertIndexTuples(
            target,
            slot,
            state,
            false,
            false,
            null_mut(),
            null_mut(),
            false,
        );
    }
}

/// Builds an index without checking the rights to its schema.
///
/// # Safety
/// `statement` has been transformed for this table.
pub unsafe fn define_index(table: Oid, statement: *mut pg_sys::IndexStmt) {
    let none = Oid::INVALID;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        pg_sys::DefineIndex(table, statement, none, none, none, false, false, false, false, true);
        #[cfg(not(feature = "pg15"))]
        pg_sys::DefineIndex(
            table, statement, none, none, none, -1, false, false, false, false, true,
        );
    }
}

/// Where a range table entry's required privileges are kept.
#[cfg(feature = "pg15")]
pub type Permissions = pg_sys::RangeTblEntry;
#[cfg(not(feature = "pg15"))]
pub type Permissions = pg_sys::RTEPermissionInfo;

#[cfg(feature = "pg15")]
unsafe fn permissions(_: *mut pg_sys::List, entry: *mut pg_sys::RangeTblEntry) -> *mut Permissions {
    entry
}

#[cfg(not(feature = "pg15"))]
unsafe fn permissions(
    all: *mut pg_sys::List,
    entry: *mut pg_sys::RangeTblEntry,
) -> *mut Permissions {
    // SAFETY: the entry belongs to the list's query.
    unsafe {
        if (*entry).perminfoindex == 0 {
            null_mut()
        } else {
            pg_sys::getRTEPermissionInfo(all, entry)
        }
    }
}

/// Null for an entry that needs none.
///
/// # Safety
/// The entry belongs to the plan.
pub unsafe fn plan_permissions(
    plan: *mut pg_sys::PlannedStmt,
    entry: *mut pg_sys::RangeTblEntry,
) -> *mut Permissions {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        return permissions((*plan).rtable, entry);
        #[cfg(not(feature = "pg15"))]
        return permissions((*plan).permInfos, entry);
    }
}

/// # Safety
/// The entry belongs to the query.
pub unsafe fn query_permissions(
    query: *mut pg_sys::Query,
    entry: *mut pg_sys::RangeTblEntry,
) -> *mut Permissions {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        return permissions((*query).rtable, entry);
        #[cfg(not(feature = "pg15"))]
        return permissions((*query).rteperminfos, entry);
    }
}

/// Marks a column as one that these outer joins can make NULL.
pub fn set_nulling_joins(column: &mut pg_sys::Var, joins: &[c_int]) {
    #[cfg(feature = "pg15")]
    let _ = (column, joins);
    #[cfg(not(feature = "pg15"))]
    for &join in joins {
        // SAFETY: adds to the column's own set.
        column.varnullingrels = unsafe { pg_sys::bms_add_member(column.varnullingrels, join) };
    }
}

/// Keeps a bitmap scan from judging a block by its number: prefetching it, or trusting the visibility map.
pub fn fetch_every_block(scan: &mut pg_sys::BitmapHeapScanState) {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    {
        scan.can_skip_fetch = false;
    }
    #[cfg(not(feature = "pg18"))]
    {
        scan.prefetch_maximum = 0;
    }
    #[cfg(feature = "pg18")]
    let _ = scan;
}

pub const MAX_ROWS_PER_PAGE: usize = (pg_sys::BLCKSZ as usize - 24) / 28;

/// Copies a bitmap page's offsets, all possible ones if it is lossy, and returns how many there are.
///
/// # Safety
/// `page` is the current result of a live iterator.
pub unsafe fn page_offsets(
    page: *mut pg_sys::TBMIterateResult,
    offsets: &mut [u16; MAX_ROWS_PER_PAGE],
) -> usize {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        if let Ok(count) = usize::try_from((*page).ntuples) {
            offsets[..count].copy_from_slice((*page).offsets.as_slice(count));
            return count;
        }
        #[cfg(feature = "pg18")]
        if !(*page).lossy {
            return pg_sys::tbm_extract_page_tuple(
                page,
                offsets.as_mut_ptr(),
                MAX_ROWS_PER_PAGE as u32,
            ) as usize;
        }
    }
    *offsets = std::array::from_fn(|place| place as u16 + 1);
    MAX_ROWS_PER_PAGE
}

/// # Safety
/// The bitmap is live, and private to this backend.
pub unsafe fn for_each_page(
    bitmap: *mut pg_sys::TIDBitmap,
    mut visit: impl FnMut(*mut pg_sys::TBMIterateResult),
) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        {
            let pages = pg_sys::tbm_begin_iterate(bitmap);
            while let Some(page) = pg_sys::tbm_iterate(pages).as_mut() {
                visit(page);
            }
            pg_sys::tbm_end_iterate(pages);
        }
        #[cfg(feature = "pg18")]
        {
            let (pages, mut page) = (pg_sys::tbm_begin_private_iterate(bitmap), Default::default());
            while pg_sys::tbm_private_iterate(pages, &mut page) {
                visit(&mut page);
            }
            pg_sys::tbm_end_private_iterate(pages);
        }
    }
}

pub fn counted_table(status: &pg_sys::PgStat_TableStatus) -> Oid {
    #[cfg(feature = "pg15")]
    return status.t_id;
    #[cfg(not(feature = "pg15"))]
    return status.id;
}

/// Whether any of these privileges is required.
pub fn requires(rights: &Permissions, privileges: u32) -> bool {
    rights.requiredPerms & pg_sys::AclMode::from(privileges) != 0
}

pub fn may_set_role(member: Oid, role: Oid) -> bool {
    // SAFETY: a catalog lookup.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::is_member_of_role(member, role);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::member_can_set_role(member, role);
    }
}

pub fn lock_is_mine(tag: &pg_sys::LOCKTAG, mode: c_int) -> bool {
    // SAFETY: a lookup in the backend's own table of locks.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return pg_sys::LockHeldByMe(tag, mode);
        #[cfg(not(any(feature = "pg15", feature = "pg16")))]
        return pg_sys::LockHeldByMe(tag, mode, false);
    }
}

/// Has SIGTERM end the process at the next safe point, as in a backend.
pub fn die_on_sigterm() {
    unsafe extern "C-unwind" {
        fn die(signal: c_int);
    }
    // SAFETY: installs Postgres's own handler.
    unsafe {
        #[cfg(not(feature = "pg18"))]
        pg_sys::pqsignal(libc::SIGTERM, Some(die));
        #[cfg(feature = "pg18")]
        pg_sys::pqsignal_be(libc::SIGTERM, Some(die));
    }
}

#[cfg(feature = "pg15")]
unsafe fn all_settings() -> &'static [*mut pg_sys::config_generic] {
    // SAFETY: the array has this length until the next setting is added.
    unsafe {
        std::slice::from_raw_parts(
            pg_sys::get_guc_variables(),
            pg_sys::GetNumConfigOptions() as usize,
        )
    }
}

/// # Safety
/// `name` is the name of a setting, as it was defined.
pub unsafe fn find_setting(name: *const c_char) -> *mut pg_sys::config_generic {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        return *all_settings()
            .iter()
            .rfind(|&&setting| libc::strcmp((*setting).name, name) == 0)
            .expect("a defined setting");
        #[cfg(not(feature = "pg15"))]
        return pg_sys::find_option(name, false, false, pg_sys::PGERROR as c_int);
    }
}

/// # Safety
/// The string belonged to a setting, which no longer points to it.
pub unsafe fn free_setting(string: *mut c_char) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        libc::free(string.cast());
        #[cfg(not(feature = "pg15"))]
        pg_sys::guc_free(string.cast());
    }
}

/// Visits at least the placeholders that are not at their default, in a stable order.
#[cfg(feature = "pg15")]
pub fn for_each_changed_setting(_anchor: &CStr, visit: impl FnMut(*mut pg_sys::config_generic)) {
    // SAFETY: nothing adds a setting meanwhile.
    unsafe { all_settings() }.iter().copied().for_each(visit);
}

/// Visits at least the placeholders that are not at their default, in a stable order.
///
/// Listing all settings sorts them, which is too slow for each statement. The changed ones are on a ring, which
/// `anchor` is on too; the ring's head is the one link that is in no setting.
#[cfg(not(feature = "pg15"))]
pub fn for_each_changed_setting(anchor: &CStr, mut visit: impl FnMut(*mut pg_sys::config_generic)) {
    use super::backend::Local;
    static HEAD: Local<std::cell::Cell<*mut pg_sys::dlist_node>> = Local::cell(null_mut());
    let setting_of = |link: *mut pg_sys::dlist_node| {
        link.wrapping_byte_sub(std::mem::offset_of!(pg_sys::config_generic, nondef_link))
            .cast::<pg_sys::config_generic>()
    };
    // SAFETY: the ring's links are live, and nothing changes a setting meanwhile.
    unsafe {
        if HEAD.get().is_null() {
            let mut count = 0;
            let all = pg_sys::get_guc_variables(&mut count);
            let all = std::slice::from_raw_parts(all, count as usize);
            let start = find_setting(anchor.as_ptr());
            assert_ne!((*start).source, pg_sys::GucSource::PGC_S_DEFAULT);
            let mut link = &raw mut (*start).nondef_link;
            while all.contains(&setting_of(link)) {
                link = (*link).next;
            }
            HEAD.set(link);
        }
        let mut link = (*HEAD.get()).next;
        while link != HEAD.get() {
            visit(setting_of(link));
            link = (*link).next;
        }
    }
}

/// # Safety
/// The entry is the query's only one.
pub unsafe fn drop_permissions(query: *mut pg_sys::Query, entry: *mut pg_sys::RangeTblEntry) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        {
            (*query_permissions(query, entry)).requiredPerms = 0;
        }
        #[cfg(not(feature = "pg15"))]
        {
            ((*query).rteperminfos, (*entry).perminfoindex) = (null_mut(), 0);
        }
    }
}

/// Makes an expanded view a plain subquery, whose rows need not have the view's type. Its lock and its
/// privileges are still checked: on 15 through the subquery itself, later through an entry of their own.
pub fn forget_view(query: &mut pg_sys::Query, entry: &mut pg_sys::RangeTblEntry) {
    #[cfg(feature = "pg15")]
    let _ = query;
    #[cfg(not(feature = "pg15"))]
    if entry.relid != Oid::INVALID {
        let view = pg_sys::RangeTblEntry {
            rtekind: pg_sys::RTEKind::RTE_RELATION,
            subquery: null_mut(),
            security_barrier: false,
            inh: false,
            ..*entry
        };
        // SAFETY: appends to the query's own list.
        query.rtable = unsafe { pg_sys::lappend(query.rtable, super::memory::boxed(view).cast()) };
        (entry.perminfoindex, entry.relkind, entry.rellockmode) = (0, 0, 0);
    }
    entry.relid = Oid::INVALID;
}

static PREFETCH: super::backend::Local<std::cell::Cell<c_int>> = super::backend::Local::cell(0);

/// [`fetch_every_block`] for the scans that EvalPlanQual makes later, until [`allow_prefetch`].
pub fn forbid_prefetch() {
    if !cfg!(feature = "pg18") {
        // SAFETY: sets the variable of a setting that has no assign hook.
        PREFETCH.set(
            unsafe { (&raw mut pg_sys::effective_io_concurrency).replace(0) }.max(PREFETCH.get()),
        );
    }
}

pub fn allow_prefetch() {
    // SAFETY: as in `forbid_prefetch`.
    unsafe {
        pg_sys::effective_io_concurrency = pg_sys::effective_io_concurrency.max(PREFETCH.replace(0))
    };
}

pub fn schema_usage(schema: Oid, role: Oid) -> pg_sys::AclResult::Type {
    // SAFETY: a catalog lookup.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::pg_namespace_aclcheck(schema, role, pg_sys::ACL_USAGE);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::object_aclcheck(
            pg_sys::NamespaceRelationId,
            schema,
            role,
            pg_sys::ACL_USAGE.into(),
        );
    }
}
