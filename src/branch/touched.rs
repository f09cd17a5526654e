//! The list of tables in whose storage a branch has rows.

use super::record::Content;
use super::schema::{self, Cache};
use crate::pg::Oid;
use crate::pg::tuple::View;
use crate::pg::value::ToSql;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touch {
    /// Rows were only read or locked.
    Read,
    Written,
}

/// Touches only accumulate, so what is remembered stays true until a rollback.
static KNOWN: Cache<(Content, Oid), Touch> = Cache::new();

pub fn forget() {
    KNOWN.clear();
}

pub fn has(content: Content, relation: Oid, at_least: Touch) -> bool {
    if KNOWN.peek(&(content, relation)) >= Some(at_least) {
        return true;
    }
    let listed = schema::get().branch_table.read();
    let found = listed.find_map(View::now(), &[content.to_sql(), relation.to_sql()], |row| {
        Some(touch(row.read(2))).filter(|&touch| touch >= at_least)
    });
    found.inspect(|&touch| KNOWN.put((content, relation), touch)).is_some()
}

pub fn note(content: Content, relation: Oid, touch: Touch) {
    if !has(content, relation, touch) {
        schema::get().branch_table.write().insert(&[
            content.to_sql(),
            relation.to_sql(),
            (touch == Touch::Written).to_sql(),
        ]);
        KNOWN.put((content, relation), touch);
    }
}

/// In the order of their OIDs, which is the order that merges lock them in.
pub fn all(content: Content) -> Vec<(Oid, Touch)> {
    let listed = schema::get().branch_table.read();
    let mut rows = listed.matching(View::now(), &[content.to_sql()]);
    let mut tables = BTreeMap::new();
    while let Some(row) = rows.forward() {
        let known = tables.entry(row.read::<Oid>(1).to_u32()).or_insert(Touch::Read);
        *known = touch(row.read(2)).max(*known);
    }
    tables.into_iter().map(|(relation, touch)| (relation.into(), touch)).collect()
}

pub fn written(content: Content) -> Vec<Oid> {
    all(content)
        .into_iter()
        .filter(|&(_, touch)| touch == Touch::Written)
        .map(|(relation, _)| relation)
        .collect()
}

fn touch(written: bool) -> Touch {
    if written { Touch::Written } else { Touch::Read }
}
