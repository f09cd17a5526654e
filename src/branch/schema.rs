//! Where ramal's own tables are in this database, and a cache for what they hold.

use crate::pg::backend::{self, Local, empty_map};
use crate::pg::heap::Heap;
use crate::pg::relation::Lock;
use crate::pg::{Code, Error, Oid, catalog};
use pgrx::pg_sys::TEXTOID;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::hash::Hash;

#[derive(Clone, Copy)]
pub struct Table {
    pub oid: Oid,
    index: &'static str,
}

impl Table {
    pub fn read(self) -> Heap {
        Heap::open(self.oid, self.index, Lock::Read)
    }

    /// `None` if the extension has just been dropped.
    pub fn try_read(self) -> Option<Heap> {
        Heap::try_open(self.oid, self.index, Lock::Read)
    }

    pub fn write(self) -> Heap {
        Heap::open(self.oid, self.index, Lock::Write)
    }
}

#[derive(Clone, Copy)]
pub struct Schema {
    pub own: Oid,
    pub store: Oid,
    pub branch: Table,
    pub branch_table: Table,
    pub statement: Table,
    pub commit: Table,
    pub settings: Table,
    pub storage: Table,
    pub twin_index: Table,
    pub confined_role: Table,
    pub passthrough: Table,
    /// The view. A change to a branch is announced under it, which spares the plans that use the table.
    pub branches: Oid,
    pub capture: Oid,
    pub notify: Oid,
}

static SCHEMA: Local<Cell<Option<Schema>>> = Local::cell(None);

/// `None` where the extension is not installed.
pub fn find() -> Option<Schema> {
    if SCHEMA.get().is_none() {
        SCHEMA.set(look_up());
    }
    SCHEMA.get()
}

pub fn get() -> Schema {
    find().unwrap_or_else(|| {
        Error::new(
            Code::PREREQUISITE,
            "not_installed: the extension ramal is not installed in this database",
        )
        .hint("Run CREATE EXTENSION ramal.")
        .raise()
    })
}

fn look_up() -> Option<Schema> {
    let (own, store) = (catalog::schema_named(c"ramal")?, catalog::schema_named(c"ramal_store")?);
    // Without the extension, anyone could have made schemas and tables of these names.
    catalog::extension_named(c"ramal")?;
    let table = |name, index| Some(Table { oid: catalog::relation_named(own, name)?, index });
    Some(Schema {
        own,
        store,
        branch: table("branch", "branch_by_name")?,
        branch_table: table("branch_table", "branch_table_key")?,
        statement: table("log_statement", "log_statement_key")?,
        commit: table("log_commit", "log_commit_key")?,
        settings: table("log_settings", "log_settings_key")?,
        storage: table("storage", "storage_key")?,
        twin_index: table("twin_index", "twin_index_key")?,
        confined_role: table("confined_role", "confined_role_key")?,
        passthrough: table("passthrough", "passthrough_key")?,
        branches: catalog::relation_named(own, "branches")?,
        capture: catalog::function_named(own, c"capture", &[])?,
        notify: catalog::function_named(own, c"notify", &[TEXTOID, TEXTOID])?,
    })
}

/// Whether a change to `relation`, or to all, concerns the table that `pick` names. Reads no catalog.
pub fn concerns(relation: Option<Oid>, pick: fn(&Schema) -> Oid) -> bool {
    relation.zip(SCHEMA.get()).is_none_or(|(relation, schema)| relation == pick(&schema))
}

/// To be called after the caches have heard of the change.
pub fn forget(relation: Option<Oid>) {
    let is_own = |schema: Schema| {
        let tables = [
            schema.branch,
            schema.branch_table,
            schema.statement,
            schema.commit,
            schema.settings,
            schema.storage,
            schema.twin_index,
            schema.confined_role,
            schema.passthrough,
        ];
        tables.iter().any(|table| relation.is_none_or(|relation| relation == table.oid))
    };
    if SCHEMA.get().is_some_and(is_own) {
        SCHEMA.set(None);
    }
}

/// What a backend remembers of a table of ramal's, until a change is announced.
pub struct Cache<K, V> {
    entries: Local<RefCell<FxHashMap<K, V>>>,
    generation: Local<Cell<u64>>,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    const CAPACITY: usize = 20_000;

    pub const fn new() -> Self {
        Self { entries: Local::new(empty_map()), generation: Local::cell(0) }
    }

    pub fn get(&self, key: K, mut load: impl FnMut(&K) -> V) -> V {
        if let Some(value) = self.entries.borrow().get(&key) {
            return value.clone();
        }
        backend::accept_changes();
        let generation = self.generation.get();
        let value = load(&key);
        // Loading takes locks, and so may have heard of a change that it did not see.
        if generation == self.generation.get() {
            self.put(key, value.clone());
        }
        value
    }

    pub fn put(&self, key: K, value: V) {
        let mut entries = self.entries.borrow_mut();
        if entries.len() >= Self::CAPACITY {
            entries.clear();
        }
        entries.insert(key, value);
    }

    pub fn peek<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: std::borrow::Borrow<Q>,
    {
        self.entries.borrow().get(key).cloned()
    }

    pub fn retain(&self, keep: impl FnMut(&K, &mut V) -> bool) {
        self.generation.set(self.generation.get() + 1);
        self.entries.borrow_mut().retain(keep);
    }

    pub fn remove(&self, key: &K) {
        self.generation.set(self.generation.get() + 1);
        self.entries.borrow_mut().remove(key);
    }

    pub fn clear(&self) {
        self.retain(|_, _| false);
    }
}
