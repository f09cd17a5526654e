//! Advisory locks that SQL cannot name, so that no user can take or spoof them; and the lock of each transaction.

use pgrx::pg_sys::{self, LockAcquireResult};
use std::ffi::c_int;

#[derive(Clone, Copy)]
pub enum Mode {
    Shared = pg_sys::ShareLock as isize,
    Exclusive = pg_sys::ExclusiveLock as isize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    /// Or until the current subtransaction is rolled back.
    TransactionEnds,
    Released,
}

pub struct Advisory(pg_sys::LOCKTAG);

impl Advisory {
    /// `class` shows as `objsubid` in `pg_locks`. SQL's own advisory locks have 1 and 2.
    pub fn new(class: u16, key: i64) -> Self {
        Self(pg_sys::LOCKTAG {
            // SAFETY: reads the backend's state.
            locktag_field1: unsafe { pg_sys::MyDatabaseId }.to_u32(),
            locktag_field2: (key >> 32) as u32,
            locktag_field3: key as u32,
            locktag_field4: class,
            locktag_type: pg_sys::LockTagType::LOCKTAG_ADVISORY as u8,
            locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
        })
    }

    pub fn wait_for(&self, mode: Mode, until: Until) {
        // SAFETY: the tag is complete.
        unsafe { pg_sys::LockAcquire(&self.0, mode as c_int, until == Until::Released, false) };
    }

    /// Fails if another session holds the lock in a conflicting mode, or waits to.
    pub fn try_take(&self, mode: Mode, until: Until) -> bool {
        // SAFETY: the tag is complete.
        unsafe {
            pg_sys::LockAcquire(&self.0, mode as c_int, until == Until::Released, true)
                != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
        }
    }

    pub fn release(&self, mode: Mode, until: Until) {
        // SAFETY: the tag is complete.
        unsafe { pg_sys::LockRelease(&self.0, mode as c_int, until == Until::Released) };
    }

    /// For a lock that has just been taken until the transaction ends.
    pub fn released_on_error(self, mode: Mode) -> ReleasedOnError {
        // SAFETY: reads the backend's state.
        ReleasedOnError { lock: self, mode, owner: unsafe { pg_sys::CurrentResourceOwner } }
    }

    pub fn is_mine(&self, mode: Mode) -> bool {
        super::compat::lock_is_mine(&self.0, mode as c_int)
    }
}

/// Gives a transaction's lock back as an error unwinds, ahead of the rollback.
pub struct ReleasedOnError {
    lock: Advisory,
    mode: Mode,
    owner: pg_sys::ResourceOwner,
}

impl Drop for ReleasedOnError {
    fn drop(&mut self) {
        if std::thread::panicking() && self.lock.is_mine(self.mode) {
            // SAFETY: the owner is that of a call that is still on the stack; the rollback sets the current one anew.
            unsafe { pg_sys::CurrentResourceOwner = self.owner };
            self.lock.release(self.mode, Until::TransactionEnds);
        }
    }
}

/// A transaction, whether or not it has an id.
#[derive(Clone, Copy)]
pub struct VirtualTransaction {
    pub backend: u32,
    pub number: u32,
}

impl VirtualTransaction {
    pub fn current() -> Self {
        let (backend, number) = super::compat::my_virtual_transaction();
        Self { backend: backend as u32, number }
    }

    /// Every backend's number is below this.
    pub fn backends() -> u32 {
        // SAFETY: set once, as the server starts. Before 17, the numbers start at one.
        unsafe { pg_sys::MaxBackends as u32 + 1 }
    }

    /// Until it has ended. Like any wait for a lock, it can be cancelled, time out or be found to be a deadlock.
    pub fn wait(self) {
        let id = super::compat::virtual_transaction(self.backend as c_int, self.number);
        // SAFETY: Postgres takes any backend's number, and any transaction's.
        unsafe { pg_sys::VirtualXactLock(id, true) };
    }
}
