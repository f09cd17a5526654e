//! Roles: who is running, and running as someone else.

use super::{Oid, settings, text};
use pgrx::pg_sys;
use std::ffi::c_int;

/// The superuser that made the cluster, which cannot be dropped.
pub const OWNER: Oid = Oid::from_u32(10);

pub fn current_user() -> Oid {
    // SAFETY: reads the session's state.
    unsafe { pg_sys::GetUserId() }
}

/// The role of `SET ROLE`, whatever definer function is running.
pub fn outer_user() -> Oid {
    // SAFETY: reads the session's state.
    unsafe { pg_sys::GetOuterUserId() }
}

pub fn session_user() -> Oid {
    // SAFETY: reads the session's state.
    unsafe { pg_sys::GetSessionUserId() }
}

pub fn is_superuser(role: Oid) -> bool {
    // SAFETY: a catalog lookup.
    unsafe { pg_sys::superuser_arg(role) }
}

pub fn has_privileges_of(member: Oid, role: Oid) -> bool {
    // SAFETY: a catalog lookup.
    member == role || unsafe { pg_sys::has_privs_of_role(member, role) }
}

/// `None` if the role has been dropped.
pub fn role_name(role: Oid) -> Option<String> {
    // SAFETY: the result is null or a C string.
    unsafe {
        let name = pg_sys::GetUserNameFromId(role, true);
        (!name.is_null()).then(|| text::from_server(name))
    }
}

/// Runs `body` as a definer function of `role` would. After an error, the rollback restores the user.
pub fn as_role<T>(role: Oid, body: impl FnOnce() -> T) -> T {
    switch(role, pg_sys::SECURITY_LOCAL_USERID_CHANGE, body)
}

/// Runs code that `role` controls, such as an index expression, so that it leaves nothing in the session.
/// Row-level security does not apply to the role's own tables.
pub fn sandboxed<T>(role: Oid, body: impl FnOnce() -> T) -> T {
    let flags = pg_sys::SECURITY_LOCAL_USERID_CHANGE
        | pg_sys::SECURITY_RESTRICTED_OPERATION
        | pg_sys::SECURITY_NOFORCE_RLS;
    switch(role, flags, || settings::scoped(body))
}

/// Like [`sandboxed`], as the current user and with that user's policies.
pub fn restricted<T>(body: impl FnOnce() -> T) -> T {
    switch(current_user(), pg_sys::SECURITY_RESTRICTED_OPERATION, || settings::scoped(body))
}

/// Runs ramal's own SQL as a superuser, out of reach of `search_path`.
/// Never use it on a user's table: even planning runs the functions of its indexes and constraints.
pub fn as_owner<T>(body: impl FnOnce() -> T) -> T {
    as_role(OWNER, || {
        settings::scoped(|| {
            settings::set("search_path", "pg_catalog, pg_temp");
            body()
        })
    })
}

fn switch<T>(role: Oid, flags: u32, body: impl FnOnce() -> T) -> T {
    let (mut user, mut context) = (Oid::INVALID, 0);
    // SAFETY: saves and sets the session's state.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
        pg_sys::SetUserIdAndSecContext(role, context | flags as c_int);
    }
    let result = body();
    // SAFETY: restores what was saved.
    unsafe { pg_sys::SetUserIdAndSecContext(user, context) };
    result
}
