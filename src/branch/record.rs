//! A branch's row in `ramal.branch`.

use super::errors::{bad_argument, not_open};
use super::publication;
use super::schema::{self, Cache};
use crate::pg::lock::{Advisory, Mode, Until};
use crate::pg::tuple::{Slot, View};
use crate::pg::value::{Jsonb, ToSql, Value};
use crate::pg::{Code, Error, Oid, backend, identity, spi};
use pgrx::pg_sys::TransactionId;
use std::cell::Cell;
use std::rc::Rc;

pub const MAIN: &str = "main";
const MAX_NAME_BYTES: usize = 200;
const MAX_NOTE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BranchId(pub i64);

/// Tags what a branch has stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Content(pub i64);

impl Content {
    pub fn new() -> Self {
        // `nextval` would change what the application's `lastval()` returns.
        let counting = Advisory::new(super::claim::NUMBER_LOCK, 0);
        counting.wait_for(Mode::Exclusive, Until::TransactionEnds);
        let number = spi::catalog("SELECT setval('ramal.branch_id', coalesce(pg_sequence_last_value('ramal.branch_id'), 0) + 1)").value();
        counting.release(Mode::Exclusive, Until::TransactionEnds);
        Self(number)
    }

    /// Where a merge keeps what it really wrote.
    pub fn landed(self) -> Self {
        Self(-self.0)
    }
}

impl ToSql for Content {
    const TYPE: Oid = i64::TYPE;
    fn to_sql(&self) -> Value {
        self.0.to_sql()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Status {
    Open,
    Proposed,
    Merged,
    Rejected,
    Discarded,
}

impl Status {
    const ALL: [Self; 5] =
        [Self::Open, Self::Proposed, Self::Merged, Self::Rejected, Self::Discarded];

    pub fn name(self) -> &'static str {
        ["open", "proposed", "merged", "rejected", "discarded"][self as usize]
    }
}

#[derive(Clone)]
pub struct Branch {
    pub id: BranchId,
    pub content: Content,
    pub owner: Oid,
    pub track_reads: bool,
    observed: bool,
    pub name: String,
    pub status: Status,
    pub problem: Option<String>,
    /// Set while it is a proposal, and once it has been decided as one.
    pub digest: Option<String>,
    /// The transaction that last changed the row, until a snapshot has been seen to include it.
    pub changed_by: Cell<Option<TransactionId>>,
}

static BY_NAME: Cache<String, Rc<Branch>> = Cache::new();

pub fn forget(relation: Option<Oid>) {
    if schema::concerns(relation, |schema| schema.branches) {
        BY_NAME.clear();
    }
}

impl Branch {
    /// The newest branch of this name, whoever owns it.
    pub fn named(name: &str) -> Option<Rc<Self>> {
        // A finished branch gives its name up without an announcement.
        let cached = BY_NAME.peek(name).filter(|branch| !branch.is_finished());
        cached.or_else(|| {
            Self::newest(name, |_| true)
                .inspect(|branch| BY_NAME.put(name.to_owned(), branch.clone()))
        })
    }

    pub fn newest(name: &str, wanted: impl Fn(&Self) -> bool) -> Option<Rc<Self>> {
        let branches = schema::find()?.branch.read();
        let mut scan = branches.matching(View::now(), &[name.to_sql()]);
        let read = |row: Slot| {
            let status: String = row.read(6);
            Self {
                id: BranchId(row.read(0)),
                content: Content(row.read(1)),
                owner: row.read(2),
                track_reads: row.read(3),
                observed: row.read(4),
                name: name.to_owned(),
                status: Status::ALL
                    .into_iter()
                    .find(|known| known.name() == status)
                    .expect("a known status"),
                problem: row.read(7),
                digest: row.read(8),
                changed_by: Cell::new(Some(row.writer())),
            }
        };
        std::iter::from_fn(|| scan.backward().map(read)).find(wanted).map(Rc::new)
    }

    /// Makes up a name if there is none.
    pub fn create(
        name: Option<String>,
        metadata: Jsonb,
        track_reads: bool,
        forked_from: Option<&str>,
    ) -> Rc<Self> {
        name.iter().for_each(|name| check_name(name));
        check_note("metadata", Some(&metadata.0));
        publication::refuse_if_published();
        let name = name.unwrap_or_else(|| format!("branch-{:012x}", backend::random() >> 15));
        let inserted = spi::catalog(
            "INSERT INTO ramal.branch (id, content, owner, track_reads, name, metadata, forked_from)
             VALUES ($6, $6, $1, $2, $3, $4, $5)
             ON CONFLICT (name) WHERE status IN ('open', 'proposed') DO NOTHING",
        );
        if inserted
            .bind(identity::current_user())
            .bind(track_reads)
            .bind(&name)
            .bind(metadata)
            .bind(forked_from)
            .bind(Content::new())
            .run()
            == 0
        {
            Error::new(
                Code::NAME_IN_USE,
                format!("name_in_use: there is already a branch \"{name}\""),
            )
            .hint("Choose another name, or enter that branch with ramal_checkout.")
            .raise();
        }
        Self::named(&name).expect("the branch that was just made")
    }

    pub fn metadata(&self) -> Jsonb {
        spi::catalog("SELECT metadata FROM ramal.branch WHERE id = $1").bind(self.id.0).value()
    }

    /// The branch as ramal itself fills it, under this content.
    pub fn building(&self, content: Content) -> Rc<Self> {
        Rc::new(Self { content, track_reads: false, ..self.clone() })
    }

    /// Who proposed it, and why.
    pub fn proposal(&self) -> Option<String> {
        let sql = "SELECT proposed_by::text || coalesce(': ' || left(proposal_reason, 500), '') FROM ramal.branch WHERE id = $1";
        spi::catalog(sql).bind(self.id.0).value()
    }

    pub fn is_finished(&self) -> bool {
        !matches!(self.status, Status::Open | Status::Proposed)
    }

    /// Where the rows of its diff are.
    pub fn changes(&self) -> Content {
        if self.observed { self.content.landed() } else { self.content }
    }

    pub fn require(&self, allowed: &[Status]) {
        if allowed.contains(&self.status) {
            return;
        }
        let (state, hint) = match self.status {
            Status::Open if allowed == [Status::Merged] => {
                ("has not been merged", "To drop its changes, call ramal_discard.")
            }
            Status::Open => ("has not been proposed", "Its owner proposes it with ramal_propose."),
            Status::Proposed => (
                "is proposed",
                "A reviewer decides with ramal_approve or ramal_reject; ramal_withdraw opens it again.",
            ),
            Status::Merged => ("has been merged", FINISHED_HINT),
            Status::Rejected => ("has been rejected", FINISHED_HINT),
            Status::Discarded => ("has been discarded", FINISHED_HINT),
        };
        not_open(&self.name, state, hint).raise()
    }

    /// Runs an UPDATE of the row whose id is `$1`, and tells every backend.
    pub fn update(&self, sql: &'static str, bind: impl FnOnce(spi::Query) -> spi::Query) {
        bind(spi::catalog(sql).bind(self.id.0)).run();
        announce_change();
    }

    pub fn finish(&self, status: Status, reason: Option<&str>, observed: bool) {
        check_note("reason", reason);
        let sql = "UPDATE ramal.branch SET status = $2, decided_by = $3, decided_at = now(), decision_reason = $4, observed = $5 WHERE id = $1";
        self.update(sql, |query| {
            query.bind(status.name()).bind(identity::current_user()).bind(reason).bind(observed)
        });
    }
}

pub const FINISHED_HINT: &str = "Start a new branch with ramal_begin. A session leaves a branch with SELECT ramal_checkout('main').";

pub fn announce_change() {
    backend::announce_change(schema::get().branches);
}

/// Records why these branches cannot merge as they are.
pub fn set_problem(contents: &[i64], problem: &str) {
    let sql = "UPDATE ramal.branch SET problem = $2 WHERE content = ANY ($1) AND status IN ('open', 'proposed') AND problem IS NULL";
    if !contents.is_empty() && spi::catalog(sql).bind(contents).bind(problem).run() > 0 {
        announce_change();
    }
}

pub fn is_main(name: &[u8]) -> bool {
    name.is_empty() || name.eq_ignore_ascii_case(MAIN.as_bytes())
}

fn check_name(name: &str) {
    if name.len() > MAX_NAME_BYTES {
        Error::new(
            Code::LIMIT,
            format!("name_too_long: a branch's name can have {MAX_NAME_BYTES} bytes"),
        )
        .hint("Choose a shorter name, and put the details into metadata.")
        .raise();
    }
    if is_main(name.as_bytes()) {
        bad_argument(
            &format!("a branch cannot be named \"{name}\""),
            "Choose another name, or pass NULL to have one made up.",
        )
        .raise();
    }
    if name.trim() != name || name.contains(char::is_control) {
        let message = format!("the name {name:?} has a control character, or space at one end");
        bad_argument(&message, "Remove it: it may be the end of a line.").raise();
    }
}

pub fn check_note(what: &str, note: Option<&str>) {
    if note.is_some_and(|note| note.len() > MAX_NOTE_BYTES) {
        Error::new(Code::LIMIT, format!("note_too_long: a branch's {what} can have 1 MB"))
            .hint("Keep the long text in a table of your own, and refer to it.")
            .raise();
    }
}
