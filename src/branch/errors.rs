//! The errors that several parts of the branch half raise.

use crate::pg::{Code, Error};

pub fn not_found(name: &str) -> Error {
    Error::new(Code::NOT_FOUND, format!("not_found: there is no branch \"{name}\""))
        .hint("See ramal.branches for yours. A session leaves a branch with SELECT ramal_checkout('main').")
}

pub fn not_open(name: &str, state: &str, hint: &str) -> Error {
    Error::new(Code::NOT_OPEN, format!("not_open: branch \"{name}\" {state}")).hint(hint)
}

/// `what` completes "… is not possible in a branch".
pub fn unsupported(what: &str) -> Error {
    Error::new(Code::UNSUPPORTED, format!("unsupported: {what} is not possible in a branch"))
        .hint("Run it on main: SELECT ramal_checkout('main').")
}

pub fn denied(message: &str, hint: &str) -> Error {
    Error::new(Code::DENIED, format!("denied: {message}")).hint(hint)
}

pub fn bad_argument(message: &str, hint: &str) -> Error {
    Error::new(Code::BAD_ARGUMENT, format!("bad_argument: {message}")).hint(hint)
}

pub fn outrun(message: &str) -> Error {
    Error::new(Code::SERIALIZATION_FAILURE, format!("could not serialize access: {message}"))
        .hint("Run the transaction again.")
}
