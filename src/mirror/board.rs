//! What backends, the launcher and the workers tell each other, in shared memory: one [`Post`] for each database.
//!
//! A commit touches atomics only. The spinlocks are held for a copy of a few fields and never across a call
//! into Postgres; `Board::assignment` is taken before `Post::details`.

use super::fault::Fault;
use super::limits::{self, MAX_DATABASES};
use crate::pg::Oid;
use crate::pg::shared::{Shared, Signal, Waker};
use crate::pg::value::Timestamp;
use crate::pg::wal::{self, Lsn};
use arrayvec::ArrayString;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, Ordering::SeqCst};

type Mutex<T> = spin::mutex::SpinMutex<T, spin::Yield>;

static BOARD: Shared<Board> = Shared::new(c"ramal mirror");

struct Board {
    /// The database of each post, or zero. Apart from the posts, so that a commit scans few cache lines.
    databases: [AtomicU32; MAX_DATABASES],
    posts: [Post; MAX_DATABASES],
    assignment: Mutex<()>,
    launcher: Waker,
}

impl Default for Board {
    fn default() -> Self {
        let (databases, posts) =
            (std::array::from_fn(|_| AtomicU32::new(0)), std::array::from_fn(|_| Post::default()));
        Self { databases, posts, assignment: Mutex::default(), launcher: Waker::default() }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Phase {
    #[default]
    Starting,
    Copying,
    Streaming,
    /// See `Details::fault`.
    Failing,
}

#[derive(Clone, Copy, Default)]
pub struct Details {
    /// Of the worker; zero while there is none.
    pub pid: i32,
    /// A backend that is dropping the database or the extension. No worker may start.
    pub held_by: i32,
    /// Counts the calls for a worker, so that one which finds nothing to do misses none.
    pub summons: u64,
    pub launch_after: i64,
    /// Since a worker last got as far as connecting.
    pub launches: u32,
    pub phase: Phase,
    pub fault: Option<Fault>,
    /// A copy waits for the running write transactions to end.
    pub is_awaiting_snapshot: bool,
    /// The launcher gave the slot up at this position, as no worker could start.
    pub released_at: Option<Lsn>,
    pub applied: Option<Lsn>,
    pub transactions_applied: u64,
    pub transactions_skipped: u64,
    pub rows_applied: u64,
}

/// A place in the queue of those who wait for the graph.
pub type Ticket = u64;

#[derive(Default)]
pub struct Post {
    details: Mutex<Details>,
    /// How `ramal_cypher` reaches the graph, as JSON.
    pub access: Mutex<ArrayString<2048>>,
    pub worker: Waker,
    /// Whether the worker sleeps until the next commit.
    pub is_listening: AtomicBool,
    /// The worker is to start again from the checkpoint; or as a new process, with the database's new settings.
    pub must_restart: AtomicBool,
    pub must_exit: AtomicBool,
    last_commit: AtomicU64,
    /// The time of the oldest commit that the graph may lack, or zero.
    behind_since: AtomicI64,
    asked: AtomicU64,
    /// The last ticket that wants the checkpoint written even if nothing has changed.
    insisted: AtomicU64,
    answered: AtomicU64,
    refused: AtomicU64,
    pub changed: Signal,
}

pub fn reserve() {
    BOARD.reserve();
}

pub fn launcher() -> &'static Waker {
    &BOARD.get().launcher
}

pub fn posts() -> impl Iterator<Item = (Oid, &'static Post)> {
    let board = BOARD.get();
    let all =
        board.databases.iter().map(|database| Oid::from(database.load(SeqCst))).zip(&board.posts);
    all.filter(|(database, _)| *database != Oid::INVALID)
}

pub fn find(database: Oid) -> Option<&'static Post> {
    posts().find(|(owner, _)| *owner == database).map(|(_, post)| post)
}

/// Sees to it that a worker looks at this database from now on. `None` if every post is taken.
pub fn summon(database: Oid) -> Option<&'static Post> {
    let (board, now) = (BOARD.get(), wal::flushed());
    let assigning = board.assignment.lock();
    let post = find(database).or_else(|| {
        let free = board.databases[..limits::databases()]
            .iter()
            .position(|owner| owner.load(SeqCst) == 0)?;
        let post = &board.posts[free];
        *post.details.lock() = Details::default();
        post.access.lock().clear();
        post.last_commit.store(now.0, SeqCst);
        post.behind_since.store(0, SeqCst);
        board.databases[free].store(database.to_u32(), SeqCst);
        Some(post)
    })?;
    let details = post.update(|details| details.summons += 1);
    drop(assigning);
    if details.pid == 0 {
        board.launcher.wake();
    }
    Some(post)
}

/// Frees a database's post if `may` agrees, and lets go of all who wait on it.
pub fn vacate(database: Oid, may: impl FnOnce(&Details) -> bool) -> bool {
    let board = BOARD.get();
    let assigning = board.assignment.lock();
    let Some(index) =
        board.databases.iter().position(|owner| owner.load(SeqCst) == database.to_u32())
    else {
        return true;
    };
    let post = &board.posts[index];
    if !may(&post.details()) {
        return false;
    }
    post.update(|details| details.pid = 0);
    post.worker.clear();
    post.answered.fetch_max(post.asked(), SeqCst);
    board.databases[index].store(0, SeqCst);
    drop(assigning);
    post.changed.broadcast();
    board.launcher.wake();
    true
}

impl Post {
    pub fn details(&self) -> Details {
        *self.details.lock()
    }

    /// Returns the new details.
    pub fn update(&self, change: impl FnOnce(&mut Details)) -> Details {
        let mut details = self.details.lock();
        change(&mut details);
        *details
    }

    pub fn set_phase(&self, phase: Phase) {
        self.update(|details| (details.phase, details.fault) = (phase, None));
    }

    pub fn set_fault(&self, fault: Fault) {
        self.update(|details| (details.phase, details.fault) = (Phase::Failing, Some(fault)));
    }

    pub fn note_commit(&self, end: Lsn) {
        self.last_commit.fetch_max(end.0, SeqCst);
        if self.behind_since.load(SeqCst) == 0 {
            self.behind_since.store(Timestamp::now().0, SeqCst);
        }
        if self.is_listening.load(SeqCst) {
            self.worker.wake();
        }
    }

    pub fn last_commit(&self) -> Lsn {
        Lsn(self.last_commit.load(SeqCst))
    }

    /// The graph has all up to `position`, whose last commit was at `time`.
    pub fn note_progress(&self, position: Lsn, time: Option<Timestamp>) {
        if position >= self.last_commit() {
            self.behind_since.store(0, SeqCst);
        } else if let Some(time) = time {
            self.behind_since.store(time.0, SeqCst);
        }
    }

    pub fn behind_since(&self) -> Option<Timestamp> {
        Some(self.behind_since.load(SeqCst)).filter(|&time| time != 0).map(Timestamp)
    }

    /// Asks to be told when the graph has all the WAL that is flushed now.
    pub fn ask(&self, insist: bool) -> Ticket {
        let ticket = self.asked.fetch_add(1, SeqCst) + 1;
        if insist {
            // The worker may have answered this ticket lightly already, so take another once it must see the mark.
            self.insisted.fetch_max(ticket + 1, SeqCst);
            return self.ask(false);
        }
        self.worker.wake();
        ticket
    }

    pub fn asked(&self) -> Ticket {
        self.asked.load(SeqCst)
    }

    pub fn insisted(&self) -> Ticket {
        self.insisted.load(SeqCst)
    }

    pub fn answered(&self) -> Ticket {
        self.answered.load(SeqCst)
    }

    pub fn answer(&self, ticket: Ticket) {
        if self.answered.fetch_max(ticket, SeqCst) < ticket {
            self.changed.broadcast();
        }
    }

    pub fn refused(&self) -> Ticket {
        self.refused.load(SeqCst)
    }

    /// Tells those up to `ticket` that waiting is of no use; `Details::fault` says why.
    pub fn refuse(&self, ticket: Ticket) {
        if self.refused.fetch_max(ticket, SeqCst) < ticket {
            self.changed.broadcast();
        }
    }
}
