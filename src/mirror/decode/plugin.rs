//! The output plugin. It writes no output: it calls the worker's listener, in the same process.

use super::Tuple;
use crate::mirror::fault::Op;
use crate::pg::value::Timestamp;
use crate::pg::wal::Lsn;
use crate::pg::{Code, Error, backend, boundary, catalog, compat, worker};
use pgrx::pg_sys::{
    self, Relation, ReorderBufferChange, ReorderBufferChangeType as Action, ReorderBufferTXN,
};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::c_int;

type Context = *mut pg_sys::LogicalDecodingContext;

/// Hears committed transactions, in commit order.
pub trait Listener {
    fn begin(&mut self, end: Lsn);
    fn row(&mut self, event: RowEvent);
    /// ALTER TABLE is writing this table anew, perhaps with other values.
    fn rewrite(&mut self, relation: u32);
    fn truncate(&mut self, relations: &[u32]);
    fn commit(&mut self, commit: Commit);
}

pub struct RowEvent<'a> {
    pub relation: u32,
    pub op: Op,
    /// The replica identity of a deleted row, or of an updated one if it may have changed.
    pub old: Option<Tuple<'a>>,
    pub new: Option<Tuple<'a>>,
}

pub struct Commit {
    pub xid: u32,
    pub time: Timestamp,
    /// The relations whose definition it touched. Zero stands for any, or for a schema.
    pub altered: Vec<u32>,
    /// Those of them that it left unlogged: their next changes will not be in the WAL.
    pub unlogged: Vec<u32>,
}

thread_local! {
    static IS_PERMITTED: Cell<bool> = const { Cell::new(false) };
    static LISTENER: Cell<Option<*mut dyn Listener>> = const { Cell::new(None) };
}

/// Lets this process, a mirror's worker, use the plugin.
pub fn permit_plugin() {
    IS_PERMITTED.set(true);
    worker::pin_setting("output_plugin_libraries", "ramal");
}

pub(super) fn with_listener(listener: &mut dyn Listener, decode: impl FnOnce()) {
    // SAFETY: only the lifetime is erased; callbacks run within `decode` alone.
    LISTENER.set(Some(unsafe {
        std::mem::transmute::<*mut (dyn Listener + '_), *mut dyn Listener>(listener)
    }));
    decode();
    LISTENER.set(None);
}

fn tell(body: impl FnOnce(&mut dyn Listener)) {
    if let Some(listener) = LISTENER.get() {
        // SAFETY: `with_listener` holds the one borrow, and callbacks do not nest.
        boundary(|| body(unsafe { &mut *listener }));
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _PG_output_plugin_init(callbacks: *mut pg_sys::OutputPluginCallbacks) {
    // SAFETY: Postgres passes the struct to fill.
    let callbacks = unsafe { &mut *callbacks };
    callbacks.startup_cb = Some(startup);
    callbacks.begin_cb = Some(begin);
    callbacks.change_cb = Some(change);
    callbacks.truncate_cb = Some(truncate);
    callbacks.commit_cb = Some(commit);
}

unsafe extern "C-unwind" fn startup(
    _: Context,
    options: *mut pg_sys::OutputPluginOptions,
    _: bool,
) {
    boundary(|| {
        // Another reader would move the slot past changes that the graph has not got.
        // pg_upgrade only makes the slot again, from 17 on.
        if !IS_PERMITTED.get() && !backend::is_upgrading() {
            Error::new(
                Code::DENIED,
                "denied: only ramal's worker may use the output plugin \"ramal\"",
            )
            .hint("Use another plugin, such as pgoutput, with a slot of your own.")
            .raise();
        }
        // SAFETY: Postgres passes the struct to fill.
        unsafe { (*options).receive_rewrites = true };
    });
}

unsafe extern "C-unwind" fn begin(_: Context, transaction: *mut ReorderBufferTXN) {
    // SAFETY: the transaction is live during the callback.
    tell(|listener| listener.begin(Lsn(unsafe { (*transaction).end_lsn })));
}

unsafe extern "C-unwind" fn change(
    _: Context,
    _: *mut ReorderBufferTXN,
    relation: Relation,
    change: *mut ReorderBufferChange,
) {
    // SAFETY: the relation, the change and its tuples are live during the callback, and belong together.
    tell(|listener| unsafe {
        let rewritten = (*(*relation).rd_rel).relrewrite.to_u32();
        if rewritten != 0 {
            return listener.rewrite(rewritten);
        }
        let op = match (*change).action {
            Action::REORDER_BUFFER_CHANGE_INSERT => Op::Insert,
            Action::REORDER_BUFFER_CHANGE_UPDATE => Op::Update,
            _ => Op::Delete,
        };
        let [old, new] = compat::tuples_of_change(&*change)
            .map(|tuple| tuple.map(|tuple| Tuple::from_wal(relation, tuple)));
        listener.row(RowEvent { relation: (*relation).rd_id.to_u32(), op, old, new });
    });
}

unsafe extern "C-unwind" fn truncate(
    _: Context,
    _: *mut ReorderBufferTXN,
    count: c_int,
    relations: *mut Relation,
    _: *mut ReorderBufferChange,
) {
    // SAFETY: Postgres passes `count` open relations.
    let relation = |index| unsafe { (**relations.add(index)).rd_id.to_u32() };
    tell(|listener| listener.truncate(&(0..count as usize).map(relation).collect::<Vec<_>>()));
}

unsafe extern "C-unwind" fn commit(_: Context, transaction: *mut ReorderBufferTXN, _: u64) {
    // SAFETY: the transaction is live during the callback; a message's id tells which member it holds.
    tell(|listener| unsafe {
        let transaction = &*transaction;
        let messages = (0..transaction.ninvalidations as usize)
            .map(|index| &*transaction.invalidations.add(index));
        let altered = messages.filter_map(|message| match i32::from(message.id) {
            pg_sys::SHAREDINVALRELCACHE_ID => Some(message.rc.relId.to_u32()),
            cache if cache == pg_sys::SysCacheIdentifier::NAMESPACEOID as i32 => Some(0),
            _ => None,
        });
        let time = Timestamp(transaction.xact_time.commit_time);
        let altered: Vec<u32> = altered.collect::<BTreeSet<_>>().into_iter().collect();
        let is_unlogged = |relation: &u32| {
            catalog::class((*relation).into()).is_some()
                && pg_sys::get_rel_persistence((*relation).into()) as u8
                    == pg_sys::RELPERSISTENCE_UNLOGGED
        };
        let unlogged = altered.iter().copied().filter(is_unlogged).collect();
        listener.commit(Commit { xid: transaction.xid.into(), time, altered, unlogged });
    });
}
