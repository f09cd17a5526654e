//! Postgres's lists and bitmap sets as iterators.

use pgrx::pg_sys::{self, Bitmapset, List, ListCell, Oid};

unsafe fn cells(
    list: *const List,
) -> impl DoubleEndedIterator<Item = ListCell> + ExactSizeIterator {
    // SAFETY: the caller's list is NIL or live. Each step reads `elements` anew, as appending moves it.
    unsafe {
        (0..list.as_ref().map_or(0, |list| list.length as usize))
            .map(move |i| *(*list).elements.add(i))
    }
}

/// # Safety
/// `list` is NIL or a live list of pointers to `T`.
pub unsafe fn pointers<T>(
    list: *const List,
) -> impl DoubleEndedIterator<Item = *mut T> + ExactSizeIterator {
    // SAFETY: the caller's promise.
    unsafe { cells(list).map(|cell| cell.ptr_value.cast()) }
}

/// # Safety
/// `list` is NIL or a live list of OIDs.
pub unsafe fn oids(list: *const List) -> impl Iterator<Item = Oid> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).map(|cell| cell.oid_value) }
}

/// # Safety
/// `list` is NIL or a live list of integers.
pub unsafe fn integers(list: *const List) -> impl Iterator<Item = i32> {
    // SAFETY: the caller's promise.
    unsafe { cells(list).map(|cell| cell.int_value) }
}

/// The item at a position counted from 1, as range tables are.
///
/// # Safety
/// `list` is a live list of pointers to `T`.
pub unsafe fn nth<T>(list: *const List, position: usize) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { pointers(list).nth(position - 1).expect("a position within the list") }
}

pub fn of<T>(items: impl IntoIterator<Item = *mut T>) -> *mut List {
    // SAFETY: appends to a list of its own.
    items
        .into_iter()
        .fold(std::ptr::null_mut(), |list, item| unsafe { pg_sys::lappend(list, item.cast()) })
}

/// The attribute numbers in a set of columns, such as `updatedCols`.
///
/// # Safety
/// `set` is null or live.
pub unsafe fn attribute_numbers(set: *const Bitmapset) -> impl Iterator<Item = i16> {
    // SAFETY: the caller's promise.
    let next = move |&member: &i32| {
        Some(unsafe { pg_sys::bms_next_member(set, member) }).filter(|&next| next >= 0)
    };
    std::iter::successors(next(&-1), next)
        .map(|member| (member + pg_sys::FirstLowInvalidHeapAttributeNumber) as i16)
}
