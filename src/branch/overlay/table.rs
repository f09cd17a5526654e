//! The tables that this transaction has patched.

use super::hidden::Summary;
use super::patch;
use crate::branch::errors::unsupported;
use crate::branch::record::Content;
use crate::branch::schema;
use crate::branch::storage::{Storage, Store};
use crate::branch::touched::{self, Touch, Touches};
use crate::pg::backend::{self, Local, Subtransaction, empty_map};
use crate::pg::heap;
use crate::pg::relation::{Lock, Open, Rel};
use crate::pg::tuple::{Tid, View};
use crate::pg::{Oid, compat, faults};
use pgrx::pg_sys::{self, BTREE_AM_OID, IndexAmRoutine};
use rustc_hash::FxHashMap;
use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

pub struct Table {
    pub rel: Open,
    /// The branch's, or for a replay where it records what lands.
    pub content: Content,
    observing: bool,
    patched_in: Subtransaction,
    capture: Oid,
    storage: RefCell<Option<Rc<Storage>>>,
    /// Snapshots of this command and earlier ones see no row of the branch. `None` if none does.
    overlaid_after: Cell<Option<i64>>,
    touches: Cell<Touches>,
    summary: RefCell<Option<Rc<Summary>>>,
    /// Only ever grows, and its items do not move.
    indexes: RefCell<Vec<Rc<Index>>>,
    indexes_are_current: Cell<bool>,
    pub last_write: Cell<Option<LastWrite>>,
}

/// What the index entries of the row that was written last need to know.
#[derive(Clone, Copy)]
pub struct LastWrite {
    pub tid: Tid,
    pub is_update: bool,
    pub speculative: bool,
    /// The twin's indexes already lead to it.
    pub heap_only: bool,
    pub key_is_free: bool,
    /// It is its own shadow, so main's index has been found not to have its key.
    pub is_created: bool,
}

pub struct Index {
    twin: RefCell<Option<Twin>>,
    pub rel: Open,
    own_methods: *mut IndexAmRoutine,
    pub is_btree: bool,
    columns: OnceCell<Option<Vec<usize>>>,
    /// The last update left all that this index looks at as it was.
    pub unchanged: Cell<bool>,
}

enum Twin {
    /// The twin's own index on the key. During a concurrent reindex two indexes share it, and the spare only reads.
    Key {
        is_spare: bool,
    },
    Named(String, OnceCell<Option<heap::Index>>),
}

static TABLES: Local<RefCell<FxHashMap<Oid, Rc<Table>>>> = Local::new(empty_map());
/// An entry was invalidated when it could not be rebuilt, so no callback will follow its rebuild.
static NEEDS_REVALIDATION: Local<Cell<bool>> = Local::cell(false);

/// The result is valid until the transaction leaves its side, by when no scan or write is under way.
pub fn find(relation: Oid) -> Option<&'static Table> {
    // SAFETY: as above; see `release_all`.
    TABLES.borrow().get(&relation).map(|table| unsafe { &*Rc::as_ptr(table) })
}

/// # Safety
/// `relation` is open, and a wrapper was called for it.
pub unsafe fn of(relation: pg_sys::Relation) -> &'static Table {
    // SAFETY: the caller's promise.
    find(unsafe { (*relation).rd_id }).expect("a patched table")
}

/// For a table or a view that the caller has locked.
pub fn patch(relation: Oid, content: Content, observing: bool) -> &'static Table {
    let table = find(relation).unwrap_or_else(|| {
        // The statement's own lock could go with a savepoint or a cursor that fails, while the patch stays.
        let rel = Open::pin(relation).expect("a locked table");
        rel.lock(Lock::Read);
        if !rel.is_view() && !patch::is_heap(*rel) {
            let what =
                if observing { "recording a merge's writes to" } else { "writing or locking" };
            unsupported(&format!("{what} {}, which is not a heap table,", rel.name())).raise();
        }
        let table = Table {
            rel,
            content,
            observing,
            patched_in: backend::subtransaction(),
            capture: schema::get().capture,
            storage: RefCell::new(None),
            overlaid_after: Cell::new(None),
            touches: Cell::default(),
            summary: RefCell::default(),
            indexes: RefCell::default(),
            indexes_are_current: Cell::new(observing),
            last_write: Cell::new(None),
        };
        patch::apply(*table.rel, observing, table.capture);
        TABLES.borrow_mut().insert(relation, Rc::new(table));
        find(relation).expect("the table that was just added")
    });
    table.sync_indexes();
    table
}

/// A rebuild of its relcache entry has reset the table's pointers.
pub fn repatch(relation: Option<Oid>) {
    let tables = TABLES.borrow();
    let all = relation.is_none().then(|| tables.values()).into_iter().flatten();
    for table in relation.and_then(|relation| tables.get(&relation)).into_iter().chain(all) {
        table.indexes_are_current.set(table.observing);
        // SAFETY: the entry is pinned.
        NEEDS_REVALIDATION
            .set(NEEDS_REVALIDATION.get() || unsafe { !(*table.rel.raw()).rd_isvalid });
        if !faults::switched_on("no_repatch") {
            patch::apply(*table.rel, table.observing, table.capture);
        }
    }
    if schema::concerns(relation, |schema| schema.storage.oid) {
        tables.values().for_each(|table| table.indexes_are_current.set(table.observing));
    }
}

#[inline]
pub fn revalidate() {
    if NEEDS_REVALIDATION.replace(false) {
        let relations: Vec<Oid> = TABLES.borrow().keys().copied().collect();
        for relation in relations {
            drop(Open::pin(relation));
            repatch(Some(relation));
        }
    }
}

pub fn release_all() {
    // The map's room is kept for the next transaction.
    let mut tables = TABLES.take();
    tables.clear();
    tables.shrink_to(16);
    TABLES.replace(tables);
    compat::allow_prefetch();
}

/// Lets go of what the subtransaction patched or created, as it may also have altered those tables; but not of one
/// that a cursor is still reading.
pub fn abort_from(subtransaction: Subtransaction, is_in_use: impl Fn(Oid) -> bool) {
    let is_undone = |rel: Rel| rel.created_in().is_some_and(|id| id >= subtransaction);
    let undone: Vec<_> = TABLES
        .borrow_mut()
        .extract_if(|&relation, table| table.patched_in >= subtransaction && !is_in_use(relation))
        .collect();
    drop(undone);
    for table in TABLES.borrow().values() {
        table.touches.take();
        let storage = table.storage.borrow_mut().take_if(|storage| storage.opened().any(is_undone));
        if storage.is_some() {
            table.overlaid_after.set(None);
            table.summary.take();
        }
        for index in table
            .indexes
            .borrow()
            .iter()
            .filter(|index| storage.is_some() || index.opened_twin().is_some_and(is_undone))
        {
            index.twin.take();
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        patch::remove(*self.rel);
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        // SAFETY: the index is still pinned.
        unsafe { patch::remove_from_index(*self.rel, self.own_methods) };
    }
}

impl Table {
    /// Makes the storage if need be. From now on, scans look at it.
    pub fn storage(&self) -> Rc<Storage> {
        self.provide_storage(false)
    }

    fn provide_storage(&self, writes: bool) -> Rc<Storage> {
        let known = self.storage.borrow().clone();
        known.unwrap_or_else(|| self.attach(writes))
    }

    fn attach(&self, writes: bool) -> Rc<Storage> {
        let relation = self.rel.oid();
        // SERIALIZABLE needs the predicate locks that scanning the twin takes, rows or none.
        let for_all_snapshots =
            backend::is_serializable() || touched::is_written(self.content, relation);
        // SAFETY: marks the command as used, so that the next statement's snapshot has a later one.
        let after = if for_all_snapshots {
            -1
        } else {
            unsafe { pg_sys::GetCurrentCommandId(true) }.into()
        };
        let storage = Rc::new(Storage::hold(relation, writes));
        self.storage.replace(Some(storage.clone()));
        self.overlaid_after.set(Some(after));
        compat::forbid_prefetch();
        self.indexes_are_current.set(self.observing);
        storage
    }

    pub fn is_overlaid(&self) -> bool {
        self.overlaid_after.get().is_some()
    }

    /// The storage, unless this snapshot can see nothing of the branch in it.
    #[inline]
    pub fn overlay_for(&self, view: View) -> Option<&'static Storage> {
        let after = self.overlaid_after.get()?;
        // SAFETY: the snapshot is live. The storage is dropped only with the table, or by a rollback of the
        // subtransaction that made it, which ends every scan whose snapshot is late enough to get here.
        unsafe {
            let snapshot = &*view.raw();
            let sees_it = match snapshot.snapshot_type {
                pg_sys::SnapshotType::SNAPSHOT_MVCC => i64::from(snapshot.curcid) > after,
                // The planner's, as it looks for an index's extremes.
                pg_sys::SnapshotType::SNAPSHOT_NON_VACUUMABLE => false,
                _ => true,
            };
            (sees_it && !super::side::is_looking_at_main()).then(|| self.attached())
        }
    }

    /// # Safety
    /// As for `overlay_for`. There is storage, as there is wherever a row of the twin has been seen.
    pub unsafe fn attached(&self) -> &'static Storage {
        // SAFETY: the caller's promise.
        unsafe {
            &*Rc::as_ptr(self.storage.borrow().as_ref().expect("storage behind a twin's row"))
        }
    }

    /// What this backend remembers of the branch's shadows.
    #[inline]
    pub fn summary(&self, storage: &Storage) -> Rc<Summary> {
        self.summary.borrow_mut().get_or_insert_with(|| Summary::of(storage, self.content)).clone()
    }

    pub fn note(&self, touch: Touch) {
        if !self.touches.get().has(touch) {
            touched::note(self.content, self.rel.oid(), touch);
            self.touches.set(self.touches.get().with(touch));
        }
    }

    /// To be called before each write or row lock. A caller that does not know its touch yet notes it later.
    pub fn storage_for(&self, touch: Option<Touch>) -> Rc<Storage> {
        let storage = self.provide_storage(true);
        storage.twin_for_writing();
        touch.inspect(|&touch| self.note(touch));
        self.sync_indexes();
        // An unpatched index would take an entry for a row that its table does not have, which no rollback undoes.
        // SAFETY: each index is pinned.
        if let Some(index) = self
            .indexes
            .borrow()
            .iter()
            .find(|index| unsafe { (*index.rel.raw()).rd_indam } == index.own_methods)
        {
            super::guard::raise(&format!(
                "index {} is not covered by the branch",
                index.rel.name()
            ));
        }
        storage
    }

    /// CREATE INDEX CONCURRENTLY can add an index at any time, and a worker its twin.
    pub fn sync_indexes(&self) {
        // One more turn covers a change that the first heard of; discarding all caches would never let it end.
        for _ in 0..2 {
            if self.indexes_are_current.replace(true) {
                return;
            }
            self.patch_new_indexes();
        }
    }

    fn patch_new_indexes(&self) {
        for oid in self.rel.index_oids() {
            let is_new = !self.indexes.borrow().iter().any(|index| index.rel.oid() == oid);
            if let Some(rel) = is_new.then(|| Open::pin(oid)).flatten() {
                let (own_methods, is_btree) =
                    (patch::apply_to_index(*rel), rel.access_method() == BTREE_AM_OID);
                let index = Index {
                    twin: RefCell::new(None),
                    rel,
                    own_methods,
                    is_btree,
                    columns: OnceCell::new(),
                    unchanged: Cell::new(false),
                };
                self.indexes.borrow_mut().push(Rc::new(index));
            }
        }
        let Some(storage) = self.storage.borrow().clone() else { return };
        let links = storage.layout.current_twin_indexes(*self.rel);
        for index in self.indexes.borrow().iter().filter(|index| index.twin.borrow().is_none()) {
            let link = links.iter().find(|(original, _)| *original == index.rel.oid());
            index.twin.replace(link.map(|(_, name)| match *name == storage.layout.heaps[0].1 {
                true => Twin::Key { is_spare: self.key_index_is_served() },
                false => Twin::Named(name.clone(), OnceCell::new()),
            }));
        }
    }

    pub fn index(&self, oid: Oid) -> &'static Index {
        // SAFETY: an index lives as long as its table.
        unsafe {
            &*Rc::as_ptr(
                self.indexes
                    .borrow()
                    .iter()
                    .find(|index| index.rel.oid() == oid)
                    .expect("a patched index"),
            )
        }
    }

    pub fn indexes(&self) -> impl Iterator<Item = Rc<Index>> {
        (0..).map_while(|place| self.indexes.borrow().get(place).cloned())
    }

    /// Whether the entries of one of the table's indexes fill the twin's index on the key.
    pub fn key_index_is_served(&self) -> bool {
        self.indexes
            .borrow()
            .iter()
            .any(|index| index.uses_key_twin() && index.rel.definition().indisready)
    }
}

impl Index {
    /// The index on the twin that stands in for this one. A btree has the content number in front.
    pub fn twin<'a>(&self, storage: &'a Storage) -> Option<&'a heap::Index> {
        let twin = storage.heap(Store::Twin);
        match self.twin.borrow().as_ref()? {
            Twin::Key { .. } => Some(&twin.index),
            // SAFETY: the link is dropped only along with the storage.
            Twin::Named(name, opened) => opened
                .get_or_init(|| heap::Index::open(*twin.table, name))
                .as_ref()
                .map(|index| unsafe { &*std::ptr::from_ref(index) }),
        }
    }

    /// That index has the anchors too.
    pub fn uses_key_twin(&self) -> bool {
        matches!(*self.twin.borrow(), Some(Twin::Key { .. }))
    }

    /// Another index of the table gives its twin the entries.
    pub fn is_spare(&self) -> bool {
        matches!(*self.twin.borrow(), Some(Twin::Key { is_spare: true }))
    }

    fn opened_twin(&self) -> Option<Rel> {
        if let Twin::Named(_, opened) = self.twin.borrow().as_ref()? {
            opened.get()?.as_deref().copied()
        } else {
            None
        }
    }

    /// The columns that it looks at, or `None` for all.
    pub fn columns(&self) -> Option<&[usize]> {
        self.columns.get_or_init(|| self.rel.indexed_columns()).as_deref()
    }
}
