//! Keeps unapproved rows from reaching the subscribers of a publication.

use super::{schema, settings};
use crate::pg::backend::Local;
use crate::pg::{Code, Error, catalog};
use std::cell::Cell;

static KNOWN_SAFE: Local<Cell<bool>> = Local::cell(false);

pub fn forget() {
    KNOWN_SAFE.set(false);
}

pub fn refuse_if_published() {
    if KNOWN_SAFE.get() || settings::ALLOW_PUBLICATION.get() {
        return;
    }
    let schema = schema::get();
    if let Some(publication) = catalog::publication_of(&[schema.own, schema.store]) {
        Error::new(Code::PREREQUISITE, format!("published: publication \"{publication}\" would send the rows of branches to its subscribers"))
            .hint("Publish your own schemas or tables instead of all, or set ramal.allow_publication if the subscribers skip ramal's.")
            .raise();
    }
    KNOWN_SAFE.set(true);
}
