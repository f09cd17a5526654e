//! The table of settings, and the memory of their values.

use pgrx::pg_sys;
use std::ffi::{CStr, c_char, c_void};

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
        return pg_sys::find_option(name, false, false, pg_sys::PGERROR as _);
    }
}

/// Memory that Postgres will free along with a setting's value. Null if there is none to be had.
pub fn allocate_for_setting(bytes: usize) -> *mut c_void {
    // SAFETY: only allocates.
    unsafe {
        #[cfg(feature = "pg15")]
        return libc::malloc(bytes);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::guc_malloc(pg_sys::LOG as _, bytes);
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
    use crate::pg::backend::Local;
    static HEAD: Local<std::cell::Cell<*mut pg_sys::dlist_node>> =
        Local::cell(std::ptr::null_mut());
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
