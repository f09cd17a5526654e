//! The settings that a statement ran under, which policies and triggers may read.

use crate::branch::record::Content;
use crate::branch::{schema, session};
use crate::pg::backend::{self, Local};
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use crate::pg::{identity, settings, text};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::CStr;

/// Stored first, by position. The custom ones follow as names and values in turn.
const STANDARD: [&CStr; 5] =
    [c"search_path", c"TimeZone", c"DateStyle", c"default_text_search_config", REPLICATION_ROLE];
const REPLICATION_ROLE: &CStr = c"session_replication_role";

/// A branch, texts that each end in a zero byte, and the id that they are stored under.
type Stored = (Content, Vec<u8>, i64);

/// The newest row that this session stored.
static LAST: Local<RefCell<Option<Stored>>> = Local::new(None);

pub fn forget() {
    LAST.take();
}

/// The id under which the current settings are stored.
pub fn capture(content: Content) -> i64 {
    let mut current = Vec::with_capacity(256);
    STANDARD
        .iter()
        .for_each(|name| settings::peek(name, |value| current.extend(value.to_bytes_with_nul())));
    settings::for_each_custom(session::SETTING, |name, value| {
        [name, value].iter().for_each(|text| current.extend(text.to_bytes_with_nul()))
    });
    if let Some((_, _, id)) =
        LAST.borrow().as_ref().filter(|(owner, last, _)| *owner == content && *last == current)
    {
        return *id;
    }
    let texts: Vec<String> =
        current[..current.len() - 1].split(|&byte| byte == 0).map(text::decode).collect();
    let id = backend::random();
    schema::get().settings.write().insert(&[content.to_sql(), id.to_sql(), texts.to_sql()]);
    LAST.replace(Some((content, current, id)));
    id
}

fn load(content: Content, id: i64) -> Vec<String> {
    let stored = schema::get().settings.read();
    let mut rows = stored.matching(View::now(), &[content.to_sql(), id.to_sql()]);
    rows.forward().expect("the settings of an unfinished branch").read(2)
}

/// Whether they fire the triggers of a replica, in place of the ordinary ones.
pub fn are_a_replicas(content: Content, id: i64) -> bool {
    let mut settings = STANDARD.into_iter().zip(load(content, id));
    settings.any(|(name, value)| name == REPLICATION_ROLE && value == "replica")
}

/// Takes on a logged statement's settings, and none of the session's own custom ones, until the scope ends.
/// `search_path` takes the place of the statement's.
pub fn apply(content: Content, id: i64, search_path: Option<&str>) {
    let mut own = Vec::new();
    settings::for_each_custom(session::SETTING, |name, _| own.push(text::decode(name.to_bytes())));
    own.iter().for_each(|name| settings::reset_custom(name));
    let texts = load(content, id);
    let (standard, custom) = texts.split_at(STANDARD.len());
    for (name, value) in STANDARD.iter().zip(standard).skip(1) {
        settings::set_for_transaction(&text::decode(name.to_bytes()), value);
    }
    // A placeholder may since have become a module's setting, which not everyone may change.
    custom.chunks(2).for_each(|pair| settings::set_as_user(&pair[0], &pair[1]));
    let search_path = search_path.unwrap_or(&standard[0]);
    match identity::current_user() == identity::outer_user() {
        true => settings::set_for_transaction("search_path", search_path),
        // The session's temporary tables must not stand in for those that another role's triggers name.
        false => settings::set_for_transaction(
            "search_path",
            &settings::with_temporary_schema_last(search_path),
        ),
    }
}

/// Of the custom ones that had a value.
pub fn names(content: Content) -> BTreeSet<String> {
    let stored = schema::get().settings.read();
    let mut rows = stored.matching(View::now(), &[content.to_sql()]);
    let mut names = BTreeSet::new();
    while let Some(row) = rows.forward() {
        let texts: Vec<String> = row.read(2);
        let pairs = texts[STANDARD.len()..].chunks(2).filter(|pair| !pair[1].is_empty());
        names.extend(pairs.map(|pair| pair[0].clone()));
    }
    names
}
