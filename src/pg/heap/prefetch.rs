//! Bringing a block that is in shared memory into the processor's cache, ahead of its use.

use crate::pg::relation::Rel;
use pgrx::pg_sys;
use std::ops::Range;

pub const CACHE_LINE: usize = 64;

/// Where one of the table's blocks is in shared memory just now, if it is.
pub fn addresses_of(table: Rel, block: u32) -> Range<usize> {
    // SAFETY: the table is open, and only the address is taken.
    unsafe {
        let fork = pg_sys::ForkNumber::MAIN_FORKNUM;
        match pg_sys::PrefetchBuffer(table.raw(), fork, block).recent_buffer {
            ..=0 => 0..0,
            buffer => {
                let start = pg_sys::BufferGetPage(buffer).addr();
                start..start + pg_sys::BLCKSZ as usize
            }
        }
    }
}

#[inline]
pub fn prefetch(addresses: Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    for address in addresses.step_by(CACHE_LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: a hint, which reads nothing and cannot fault.
        unsafe { _mm_prefetch(address as *const i8, _MM_HINT_T1) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = addresses;
}
