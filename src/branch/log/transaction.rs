//! What the running transaction has logged, and its place in the order of commits.

use crate::branch::record::Content;
use crate::branch::{schema, settings};
use crate::pg::backend::{self, Local};
use crate::pg::heap::Heap;
use crate::pg::tuple::View;
use crate::pg::value::{Timestamp, ToSql};
use crate::pg::{Code, Error, Oid, faults, identity};
use std::cell::{Cell, RefCell};

/// The transaction's work in one branch.
#[derive(Clone, Copy)]
struct Work {
    content: Content,
    /// Set by the first write.
    txn: Option<i64>,
    new_reads: i64,
    /// The branch's log has been dropped, unless that was rolled back to a savepoint.
    maybe_dropped: bool,
}

static WORK: Local<RefCell<Vec<Work>>> = Local::new(Vec::new());
static SEQ: Local<Cell<i32>> = Local::cell(0);
/// The newest running total of reads that this session has seen, with its own since then.
static READS: Local<Cell<Option<(Content, i64)>>> = Local::cell(None);

fn work<T>(content: Content, change: impl FnOnce(&mut Work) -> T) -> T {
    let mut all = WORK.borrow_mut();
    let place = all.iter().rposition(|work| work.content == content).unwrap_or_else(|| {
        all.push(Work { content, txn: None, new_reads: 0, maybe_dropped: false });
        all.len() - 1
    });
    change(&mut all[place])
}

/// Made from the clock and the transaction's id: a sequence would change what `lastval()` returns.
pub fn id(content: Content) -> i64 {
    static LAST: Local<Cell<i64>> = Local::cell(0);
    const XID_BITS: u32 = 22;
    work(content, |work| work.txn).unwrap_or_else(|| {
        let milliseconds = (Timestamp::now().0 / 1000).max(LAST.get() + 1);
        LAST.set(milliseconds);
        let txn = milliseconds << XID_BITS
            | i64::from(backend::assigned_transaction_id() % (1 << XID_BITS));
        work(content, |work| *work.txn.insert(txn))
    })
}

/// The running transaction's id in this branch's log, if it has written there.
pub fn running(content: Content) -> Option<i64> {
    WORK.borrow().iter().find(|work| work.content == content)?.txn
}

pub fn next_seq() -> i32 {
    let step = if faults::switched_on("costly_writes") { 1 << 24 } else { 1 };
    let seq = SEQ.get().checked_add(step).unwrap_or_else(|| {
        Error::new(
            Code::LIMIT,
            "too_many_writes: a transaction can make about a billion writes in branches",
        )
        .hint("Commit more often.")
        .raise()
    });
    SEQ.set(seq);
    seq
}

pub fn last_seq() -> i32 {
    SEQ.get()
}

pub fn count_read(content: Content) {
    let known = READS.get().filter(|&(of, _)| of == content).map(|(_, total)| total);
    let total = 1 + known.unwrap_or_else(|| {
        newest_commit(&schema::get().commit.read(), content).1
            + work(content, |work| work.new_reads)
    });
    if total > settings::MAX_TRACKED_READS.get().into() {
        refuse_more_reads();
    }
    READS.set(Some((content, total)));
    work(content, |work| work.new_reads += 1);
}

pub fn refuse_more_reads() -> ! {
    READS.set(None);
    let limit = settings::MAX_TRACKED_READS.get();
    Error::new(Code::LIMIT, format!("too_many_reads: the branch has read more than {limit} rows, the limit of ramal.max_tracked_reads"))
        .hint("Read fewer rows, or begin the branch with track_reads => false.")
        .raise()
}

pub fn note_dropped(content: Content) {
    WORK.borrow_mut()
        .iter_mut()
        .filter(|work| work.content == content)
        .for_each(|work| work.maybe_dropped = true);
}

/// Its position and its total of reads.
fn newest_commit(commits: &Heap, content: Content) -> (i64, i64) {
    /// Where to start looking. A scan of all the branch's commits would read a whole page of the index.
    static RECENT: Local<Cell<Option<(Content, i64)>>> = Local::cell(None);
    let mut scan = commits.scan(View::now());
    let mut newest_from = |position: i64| {
        scan.seek_between(&[content.to_sql()], position.to_sql(), i64::MAX.to_sql());
        scan.backward().map(|row| (row.read(1), row.read(2)))
    };
    let recent = RECENT.get().filter(|&(of, _)| of == content);
    let newest = recent.and_then(|(_, position)| newest_from(position)).or_else(|| newest_from(0));
    RECENT.set(newest.map(|(position, _)| (content, position)));
    newest.unwrap_or_default()
}

pub fn commit_all() {
    WORK.take().into_iter().for_each(|work| commit(work, identity::current_user()));
}

/// Ends the logged transaction in a branch that a replay is building; the next write begins another.
pub fn commit_as(content: Content, actor: Oid) {
    let work = work(content, |work| *work);
    WORK.borrow_mut().retain(|work| work.content != content);
    commit(work, actor);
}

/// Gives the running transaction's writes their place in a fork, which has copied them.
pub fn commit_copy(content: Content, txn: i64, actor: Oid) {
    commit(Work { content, txn: Some(txn), new_reads: 0, maybe_dropped: false }, actor);
}

fn commit(work: Work, actor: Oid) {
    let schema = schema::get();
    let reads = if work.txn.is_some() { work.new_reads } else { rounded_at_random(work.new_reads) };
    let has_statements = || schema.statement.read().has(View::now(), &[work.content.to_sql()]);
    if work.txn.is_none() && reads == 0 || work.maybe_dropped && !has_statements() {
        return;
    }
    let commits = schema.commit.write();
    let (position, total) = newest_commit(&commits, work.content);
    commits.insert(&[
        work.content.to_sql(),
        (position + 1).to_sql(),
        (total + reads).to_sql(),
        work.txn.to_sql(),
        actor.to_sql(),
    ]);
    READS.set(Some((work.content, total + reads)));
}

/// Right on average, and mostly zero for a small count, which spares a reading transaction one write.
fn rounded_at_random(reads: i64) -> i64 {
    let unit = i64::from(settings::MAX_TRACKED_READS.get() / 10_000).max(1);
    (reads + backend::random() % unit) / unit * unit
}

pub fn reset() {
    WORK.borrow_mut().clear();
    SEQ.set(0);
}

pub fn forget() {
    READS.set(None);
}
