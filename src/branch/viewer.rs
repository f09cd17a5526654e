//! Showing stored rows to the current user: only the rows and the columns that a SELECT would.

use super::diff::Change;
use super::storage::Storage;
use crate::pg::catalog::{self, Privilege};
use crate::pg::column::Column;
use crate::pg::memory::Scratch;
use crate::pg::policy::Policies;
use crate::pg::relation::{Lock, Open, Rel};
use crate::pg::value::Value;
use crate::pg::{Oid, identity, json};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::rc::Rc;

/// To be used while looking at main, as policies may read tables.
pub struct Viewer {
    lenses: RefCell<FxHashMap<Oid, Rc<Lens>>>,
    memory: Scratch,
}

/// The current user's view of one table.
pub struct Lens {
    /// For a partition, its root.
    pub relation: Oid,
    /// Those that the user may select.
    pub columns: Vec<Column>,
    key: Vec<usize>,
    /// With the position in the table of each column of the relation whose policies they are.
    policies: Option<(Policies, Vec<Option<usize>>)>,
    may_select: bool,
}

impl Viewer {
    pub fn new() -> Self {
        Self { lenses: RefCell::default(), memory: Scratch::new() }
    }

    pub fn lens(&self, table: Rel) -> Rc<Lens> {
        let known = self.lenses.borrow().get(&table.oid()).cloned();
        known.unwrap_or_else(|| {
            let lens = Rc::new(self.memory.keep(|| Lens::new(table)));
            self.lenses.borrow_mut().insert(table.oid(), lens.clone());
            lens
        })
    }

    /// `None` if neither side of the change may be seen.
    pub fn change<'a>(&self, change: &Change<'a>) -> Option<(Rc<Lens>, Change<'a>)> {
        let lens = self.lens(*change.storage.table);
        let [before, after] =
            [change.before, change.after].map(|row| row.filter(|row| lens.shows(row)));
        before.or(after).map(|_| (lens, Change { before, after, ..*change }))
    }
}

impl Lens {
    fn new(table: Rel) -> Self {
        let (user, line) = (identity::current_user(), catalog::with_all_ancestors(table.oid()));
        let is_readable = |&&relation: &&Oid| {
            catalog::has_any_column_privilege(user, relation, Privilege::Select)
                && catalog::may_use_schema_of(user, relation)
        };
        // A partition goes by its root, and any other table by itself before its parents.
        let through = if table.is_partition() {
            line.iter().find(is_readable)
        } else {
            line.iter().rfind(is_readable)
        };
        let through = through.and_then(|&relation| Open::new(relation, Lock::Read));
        let all = table.columns();
        let position_of = |name: &str| {
            all.iter().find(|column| column.name == name).map(|column| column.position)
        };
        let may_select = |column: &Column| {
            through.as_ref().is_some_and(|through| {
                catalog::column_named(through.oid(), &column.name).is_some_and(|(position, _)| {
                    catalog::may_select_column(user, through.oid(), position)
                })
            })
        };
        let policies = through.as_ref().and_then(|through| {
            let mut positions = vec![None; through.width()];
            through
                .columns()
                .iter()
                .for_each(|column| positions[column.position] = position_of(&column.name));
            Some((Policies::of(**through)?, positions))
        });
        let key = Storage::key_positions(table.oid()).unwrap_or_default();
        Self {
            relation: if table.is_partition() { line[0] } else { table.oid() },
            columns: all.iter().filter(|column| may_select(column)).cloned().collect(),
            key,
            policies,
            may_select: through.is_some(),
        }
    }

    pub fn shows(&self, row: &[Value]) -> bool {
        self.may_select
            && self.policies.as_ref().is_none_or(|(policies, positions)| {
                policies.show(positions.iter().map(|position| row[(*position)?]))
            })
    }

    pub fn shows_column(&self, position: usize) -> bool {
        self.columns.iter().any(|column| column.position == position)
    }

    pub fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.key
            .iter()
            .filter_map(|&position| self.columns.iter().find(|column| column.position == position))
    }

    pub fn object<'a>(&self, columns: impl Iterator<Item = &'a Column>, row: &[Value]) -> String {
        let members: Vec<String> = columns
            .map(|column| {
                format!("{}:{}", json::string(&column.name), column.json(row[column.position]))
            })
            .collect();
        format!("{{{}}}", members.join(","))
    }

    pub fn row(&self, row: &[Value]) -> String {
        self.object(self.columns.iter(), row)
    }

    /// `None` for a table without a key.
    pub fn key(&self, row: &[Value]) -> Option<String> {
        (!self.key.is_empty()).then(|| self.object(self.key_columns(), row))
    }
}
