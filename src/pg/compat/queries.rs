//! Query trees and plans, with the privileges that they require.

use crate::pg::Oid;
use pgrx::pg_sys;
use std::ffi::c_int;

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
            std::ptr::null_mut()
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

/// Whether any of these privileges is required.
pub fn requires(rights: &Permissions, privileges: u32) -> bool {
    rights.requiredPerms & pg_sys::AclMode::from(privileges) != 0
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
            ((*query).rteperminfos, (*entry).perminfoindex) = (std::ptr::null_mut(), 0);
        }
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

/// Makes an expanded view a plain subquery, whose rows need not have the view's type. Its lock and its
/// privileges are still checked: on 15 through the subquery itself, later through an entry of their own.
pub fn forget_view(query: &mut pg_sys::Query, entry: &mut pg_sys::RangeTblEntry) {
    #[cfg(feature = "pg15")]
    let _ = query;
    #[cfg(not(feature = "pg15"))]
    if entry.relid != Oid::INVALID {
        let view = pg_sys::RangeTblEntry {
            rtekind: pg_sys::RTEKind::RTE_RELATION,
            subquery: std::ptr::null_mut(),
            security_barrier: false,
            inh: false,
            ..*entry
        };
        // SAFETY: appends to the query's own list.
        query.rtable =
            unsafe { pg_sys::lappend(query.rtable, crate::pg::memory::boxed(view).cast()) };
        (entry.perminfoindex, entry.relkind, entry.rellockmode) = (0, 0, 0);
    }
    entry.relid = Oid::INVALID;
}
