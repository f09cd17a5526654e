//! The list of tables in whose storage a branch has rows.

use super::record::Content;
use super::schema::{self, Cache};
use super::version::{self, Subject, Version};
use crate::pg::Oid;
use crate::pg::tuple::{Dirty, Slot, View};
use crate::pg::value::ToSql;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq)]
pub enum Touch {
    /// Rows were read or locked.
    Read = 1,
    /// Rows were written that can have shadows.
    Written = 2,
    /// Rows were inserted that are their own shadows.
    Created = 4,
}

#[derive(Clone, Copy, Default)]
pub struct Touches(u8);

impl Touches {
    pub const ALL: Self = Self(u8::MAX);

    /// Each touch counts as a read too.
    pub fn with(self, touch: Touch) -> Self {
        Self(self.0 | touch as u8 | Touch::Read as u8)
    }

    pub fn has(self, touch: Touch) -> bool {
        self.0 & touch as u8 != 0
    }

    pub fn has_write(self) -> bool {
        self.has(Touch::Written) || self.has(Touch::Created)
    }
}

/// Touches only accumulate, so those that are remembered stay until a rollback. As of the version there are no more.
static KNOWN: Cache<(Content, Oid), (Touches, Option<Version>)> = Cache::new();

pub fn forget() {
    KNOWN.clear();
}

/// Those that are committed by now, and this transaction's own.
pub fn of(content: Content, relation: Oid) -> Touches {
    until(content, relation, |_| false)
}

pub fn is_written(content: Content, relation: Oid) -> bool {
    until(content, relation, Touches::has_write).has_write()
}

/// All touches, or those that are remembered if they are enough.
fn until(content: Content, relation: Oid, is_enough: impl Fn(Touches) -> bool) -> Touches {
    match KNOWN.peek(&(content, relation)) {
        Some((touches, version))
            if is_enough(touches) || version.is_some_and(Version::is_current) =>
        {
            touches
        }
        _ => load(content, relation),
    }
}

fn load(content: Content, relation: Oid) -> Touches {
    let (listed, dirty) = (schema::get().branch_table.read(), Dirty::new());
    let (mut touches, mut version) =
        (Touches::default(), Version::of(Subject::Touches(content, relation)));
    let view = if version.is_some() { dirty.view() } else { View::now() };
    listed.find_map(view, &[content.to_sql(), relation.to_sql()], |row| {
        match dirty.inserter() {
            Some(_) => version = None,
            None => touches = touches.with(touch_in(row)),
        }
        None::<()>
    });
    KNOWN.put((content, relation), (touches, version));
    touches
}

pub fn note(content: Content, relation: Oid, touch: Touch) {
    let touches = until(content, relation, |touches| touches.has(touch));
    if !touches.has(touch) {
        schema::get().branch_table.write().insert(&[
            content.to_sql(),
            relation.to_sql(),
            (touch != Touch::Read).to_sql(),
            (touch == Touch::Created).to_sql(),
        ]);
        version::advance(Subject::Touches(content, relation));
        KNOWN.put((content, relation), (touches.with(touch), None));
    }
}

/// In the order of their OIDs, which is the order that merges lock them in.
pub fn all(content: Content) -> Vec<(Oid, Touches)> {
    let listed = schema::get().branch_table.read();
    let mut rows = listed.matching(View::now(), &[content.to_sql()]);
    let mut tables = BTreeMap::<_, Touches>::new();
    while let Some(row) = rows.forward() {
        let known = tables.entry(row.read::<Oid>(1).to_u32()).or_default();
        *known = known.with(touch_in(row));
    }
    tables.into_iter().map(|(relation, touches)| (relation.into(), touches)).collect()
}

pub fn written(content: Content) -> Vec<Oid> {
    all(content)
        .into_iter()
        .filter(|(_, touches)| touches.has_write())
        .map(|(relation, _)| relation)
        .collect()
}

fn touch_in(row: Slot) -> Touch {
    match (row.read(2), row.read(3)) {
        (false, _) => Touch::Read,
        (true, false) => Touch::Written,
        (true, true) => Touch::Created,
    }
}
