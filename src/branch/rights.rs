//! Who may do what with a branch.

use super::errors::{bad_argument, not_found};
use super::record::{Branch, is_main};
use crate::pg::{Oid, backend, identity, spi};
use std::rc::Rc;

pub fn owns(role: Oid, branch: &Branch) -> bool {
    identity::has_privileges_of(role, branch.owner)
}

pub fn is_reviewer(role: Oid) -> bool {
    spi::catalog("SELECT ramal.is_reviewer($1)").bind(role).value()
}

pub fn may_read(role: Oid, branch: &Branch) -> bool {
    owns(role, branch) || branch.digest.is_some() && is_reviewer(role)
}

pub fn owned(name: &str) -> Rc<Branch> {
    find(name, owns)
}

pub fn readable(name: &str) -> Rc<Branch> {
    find(name, may_read)
}

/// To anyone else, the branch does not exist.
fn find(name: &str, allowed: fn(Oid, &Branch) -> bool) -> Rc<Branch> {
    if is_main(name.as_bytes()) {
        bad_argument(
            &format!("\"{name}\" is not the name of a branch"),
            "ramal.branches lists yours.",
        )
        .raise();
    }
    backend::accept_changes();
    let is_allowed = |branch: &Branch| allowed(identity::current_user(), branch);
    // Another role may have taken the name of one of the caller's that has finished.
    let found = Branch::named(name).and_then(|newest| {
        if is_allowed(&newest) { Some(newest) } else { Branch::newest(name, is_allowed) }
    });
    found.unwrap_or_else(|| not_found(name).raise())
}
