//! Making a table's storage and its indexes.
//!
//! A worker does it in a transaction of its own, so that one branch's first write holds up no other branch and
//! survives its rollback. Only a table that this transaction has altered, or a lack of workers, has it done in place.

use super::layout::{self, Entry, Found, Key, Layout};
use super::{LIVE, Store, convert};
use crate::branch::errors::unsupported;
use crate::branch::{claim, schema};
use crate::pg::backend::{self, Local, empty_map};
use crate::pg::column::Column;
use crate::pg::lock::{Advisory, Mode, Until};
use crate::pg::relation::{Lock, Open, Rel};
use crate::pg::text::quote_identifier;
use crate::pg::{Code, Error, Oid, catalog, ddl, helper, identity, settings, spi, subtransaction};
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

const TAG: &str = r#""ramal$content" bigint, "ramal$txn" bigint, "ramal$number" bigint, "ramal$seq" integer, "ramal$step" integer, "ramal$kind" integer, "ramal$created" integer"#;
const MAX_COLUMNS: usize = 1500;

/// The table's storage, if any branch has needed it, brought up to date.
pub fn existing(table: Rel) -> Option<Rc<Layout>> {
    match layout::find(table) {
        Found::Nothing => None,
        Found::Outdated => Some(build(table)),
        Found::Ready(layout)
            if layout.unmatched_indexes.is_empty() || !may_try_indexes(table, &layout) =>
        {
            Some(layout)
        }
        Found::Ready(_) => {
            if was_altered(table) {
                maintain(table.oid())
            } else {
                ask_worker(table)
            }
            Some(ready(table).unwrap_or_else(|| build(table)))
        }
    }
}

pub fn provide(table: Rel) -> Rc<Layout> {
    existing(table).unwrap_or_else(|| build(table))
}

pub fn ready(table: Rel) -> Option<Rc<Layout>> {
    if let Found::Ready(layout) = layout::find(table) { Some(layout) } else { None }
}

fn build(table: Rel) -> Rc<Layout> {
    if backend::in_recovery() || backend::in_parallel_mode() {
        let what = format!(
            "reading {} here before it has been read since its last migration",
            table.name()
        );
        unsupported(&what)
            .hint("Read the table once in a branch on the primary, outside a parallel query.")
            .raise();
    }
    if table.width() > MAX_COLUMNS {
        Error::new(
            Code::LIMIT,
            format!("too_many_columns: a branch can hold tables of up to {MAX_COLUMNS} columns"),
        )
        .hint(format!("Work on {} on main.", table.name()))
        .raise();
    }
    let stores = Entry::of(table.oid()).and_then(|entry| entry.tables());
    if !was_altered(table) && !stores.into_iter().flatten().any(is_locked_by_me) {
        ask_worker(table);
    }
    ready(table).unwrap_or_else(|| {
        maintain(table.oid());
        ready(table).expect("storage that was just made")
    })
}

/// A worker would not see what this transaction has done to the table.
fn was_altered(table: Rel) -> bool {
    table.is_locked_by_me(Lock::Maintain)
}

fn is_locked_by_me(relation: Oid) -> bool {
    Open::pin(relation).is_some_and(|relation| relation.is_locked_by_me(Lock::Read))
}

fn ask_worker(table: Rel) {
    helper::run("ramal_maintain_storage", "ramal storage", table.oid());
    backend::accept_changes();
    layout::forget(Some(table.oid()));
}

/// A twin index only makes a branch faster. One that cannot be built now is tried again, less and less often.
fn may_try_indexes(table: Rel, layout: &Layout) -> bool {
    static TRIED: Local<RefCell<FxHashMap<Oid, (Instant, Duration)>>> = Local::new(empty_map());
    if backend::in_recovery()
        || backend::in_parallel_mode()
        || !was_altered(table) && is_locked_by_me(layout.heaps[0].0)
    {
        return false;
    }
    let mut tried = TRIED.borrow_mut();
    let (due, pause) = tried
        .entry(layout.unmatched_indexes[0])
        .or_insert((Instant::now(), Duration::from_secs(1)));
    let is_due = *due <= Instant::now();
    if is_due {
        (*due, *pause) = (Instant::now() + *pause, (*pause * 2).min(Duration::from_secs(600)));
    }
    is_due
}

/// Makes whatever the table's storage lacks, in the current transaction.
pub fn maintain(relation: Oid) {
    let Some(table) = Open::new(relation, Lock::Read) else { return };
    Advisory::new(claim::STORAGE_LOCK, relation.to_u32().into())
        .wait_for(Mode::Exclusive, Until::TransactionEnds);
    backend::accept_changes();
    let _restore = scopeguard::guard(MAINTAINING.replace(true), |was| MAINTAINING.set(was));
    backend::despite_read_only(|| {
        let mut entry = Entry::of(relation);
        if entry.as_ref().is_some_and(|entry| entry.tables().is_none()) {
            super::follow::drop_storage(
                relation,
                &format!("the storage of {} has been dropped", table.name()),
            );
            entry = None;
        }
        let mut entry = entry.unwrap_or_else(|| create_heaps(*table));
        if layout::load(*table, &entry).is_none() {
            convert::add_missing_columns(*table, &entry);
            let key = Key::choose(*table, &entry.key).as_ref().map_or(Vec::new(), Key::names);
            if key != entry.key {
                convert::change_key(*table, &mut entry, key);
            }
            create_key_indexes(&entry);
        }
        let layout = layout::load(*table, &entry).expect("storage that matches its table");
        create_twin_indexes(*table, &entry, &layout);
        announce_change();
    });
}

pub fn announce_change() {
    backend::announce_change(schema::get().storage.oid);
}

/// The stores belong to the table's owner, as whom Postgres runs index functions, but the owner has no access.
fn create_heaps(table: Rel) -> Entry {
    let stem: String =
        table.name().chars().filter(|c| c.is_ascii_lowercase() || *c == '_').take(24).collect();
    let key = Key::choose(table, &[]).as_ref().map_or(Vec::new(), Key::names);
    let mut entries = (table.oid().to_u32()..)
        .map(|number| Entry { prefix: format!("{stem}_{number}"), key: key.clone() });
    let entry = entries
        .find(|entry| Store::ALL.iter().all(|&store| entry.table(store).is_none()))
        .expect("a free name");
    let columns = table.columns();
    let declared: String =
        columns.iter().map(|column| format!(", {}", declaration(column))).collect();
    let unsampled: String =
        columns.iter().map(|column| format!(", {}", without_statistics(&column.name))).collect();
    let owner = role(table.owner());
    for_each_store(&entry, |name| {
        format!(
            "CREATE TABLE {name} ({TAG}{declared}) USING heap; ALTER TABLE {name} OWNER TO {owner}{unsampled}; REVOKE ALL ON {name} FROM {owner}"
        )
    });
    entry
        .tables()
        .into_iter()
        .flatten()
        .for_each(|store| catalog::drop_together(store, table.oid()));
    follow_row_security(table, &entry);
    spi::catalog("INSERT INTO ramal.storage VALUES ($1, $2, $3)")
        .bind(table.oid())
        .bind(&entry.prefix)
        .bind(&entry.key)
        .run();
    entry
}

pub fn role(role: Oid) -> String {
    quote_identifier(&identity::role_name(role).expect("the owner of a table"))
}

pub fn declaration(column: &Column) -> String {
    format!("{} {}", quote_identifier(&column.name), identity::as_owner(|| column.storage_type()))
}

/// `pg_stats` would show the values of branches.
pub fn without_statistics(column: &str) -> String {
    format!("ALTER {} SET STATISTICS 0", quote_identifier(column))
}

pub fn create_key_indexes(entry: &Entry) {
    let key =
        if entry.key.is_empty() { vec!["ramal$number".to_owned()] } else { entry.key.clone() };
    let key = key.iter().map(|name| quote_identifier(name)).collect::<Vec<_>>().join(", ");
    for store in Store::ALL.into_iter().filter(|&store| entry.index(store).is_none()) {
        let columns = if matches!(store, Store::Log) {
            r#""ramal$txn", "ramal$seq", "ramal$kind""#
        } else {
            &key
        };
        run_ddl(&format!(
            r#"CREATE INDEX {} ON ramal_store.{} ("ramal$content", {columns})"#,
            entry.index_name(store),
            entry.name(store)
        ));
    }
}

fn create_twin_indexes(table: Rel, entry: &Entry, layout: &Layout) {
    let twin = layout.heaps[0].0;
    patiently(|| {
        drop_twin_indexes(table, entry, |name| {
            layout.twin_indexes.iter().all(|(_, linked)| !name.starts_with(linked))
        })
    });
    for &index in &layout.unmatched_indexes {
        patiently(|| {
            let name = format!("{}_{:08x}", entry.name(Store::Twin), backend::random() as u32);
            let template = format!(
                r#"CREATE INDEX {name} ON t ("ramal$content") WHERE "ramal$kind" = {LIVE}"#
            );
            identity::as_owner(|| {
                identity::sandboxed(table.owner(), || ddl::copy_index(index, twin, &template))
            });
            let sql = "INSERT INTO ramal.twin_index VALUES ($1, $2, $3) ON CONFLICT (original) DO UPDATE SET twin = $2, relation = $3";
            spi::catalog(sql).bind(index).bind(&name).bind(table.oid()).run();
        });
    }
}

/// Gives up on work that a busy twin or some branch's rows stand in the way of.
pub fn patiently(work: impl FnOnce()) {
    let outcome = subtransaction(|| {
        settings::scoped(|| {
            settings::set("lock_timeout", "500ms");
            work();
        })
    });
    if let Err(error) = outcome
        && error.sqlstate.starts_with("57")
    {
        error.rethrow();
    }
}

/// Spares the index on the key.
pub fn drop_twin_indexes(table: Rel, entry: &Entry, unwanted: impl Fn(&str) -> bool) {
    let Some(twin) = entry.table(Store::Twin) else { return };
    let sql = "SELECT oid, relname::text FROM pg_class WHERE oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = $1)";
    let mut indexes =
        spi::catalog(sql).bind(twin).rows(|row| (row.get::<Oid>(0), row.get::<String>(1)));
    indexes.retain(|(_, name)| !name.starts_with(&entry.index_name(Store::Twin)) && unwanted(name));
    if !indexes.is_empty() {
        Open::new(twin, Lock::Exclusive);
        let (indexes, names): (Vec<Oid>, Vec<String>) = indexes.into_iter().unzip();
        indexes.into_iter().for_each(catalog::drop_relation);
        spi::catalog("DELETE FROM ramal.twin_index WHERE relation = $1 AND twin = ANY ($2)")
            .bind(table.oid())
            .bind(names)
            .run();
        announce_change();
    }
}

/// `statement` gets each store's qualified name.
pub fn for_each_store(entry: &Entry, statement: impl Fn(&str) -> String) {
    Store::ALL
        .into_iter()
        .for_each(|store| run_ddl(&statement(&format!("ramal_store.{}", entry.name(store)))));
}

static MAINTAINING: Local<Cell<bool>> = Local::cell(false);

pub fn is_maintaining() -> bool {
    MAINTAINING.get()
}

/// `pg_read_all_data` can name the stores, but does not pass a table's policies.
pub fn follow_row_security(table: Rel, entry: &Entry) {
    let twin = entry.table(Store::Twin).and_then(Open::pin).map(|twin| twin.has_row_security());
    if twin == Some(false) && table.has_row_security() {
        for_each_store(entry, |store| {
            format!("ALTER TABLE {store} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        });
    }
}

static RUNNING_DDL: Local<Cell<bool>> = Local::cell(false);

/// False again inside any function of a user's that the DDL calls, which runs as that user.
pub fn is_running_own_ddl() -> bool {
    RUNNING_DDL.get() && identity::current_user() == identity::OWNER
}

fn run_ddl(sql: &str) {
    let _restore = scopeguard::guard(RUNNING_DDL.replace(true), |was| RUNNING_DDL.set(was));
    identity::as_owner(|| {
        // Keeps the user's event triggers out of it.
        settings::set("session_replication_role", "replica");
        settings::set("client_min_messages", "warning");
        settings::set("default_tablespace", "");
        spi::sql(sql).run()
    });
}
