//! Running a log again: on main for a merge, or in a new branch for a rebase.
//!
//! Each top-level statement runs as one statement, as its role and under its settings; each transaction's deferred
//! checks run where it ended. All of it is one subtransaction, so the first failure can be reported with its entry.

use super::failure::{self, Suspects};
use super::resolve::Resolutions;
use super::statement::{Planned, Running, row_is_missing};
use super::trigger_made::TriggerMade;
use crate::branch::errors::denied;
use crate::branch::log::{self, Entry, Log, Op, Outcome, Part, Statement, recorder, transaction};
use crate::branch::overlay::steering::{Replaying, Steering};
use crate::branch::record::Content;
use crate::branch::session;
use crate::pg::feed::{Subject, Write};
use crate::pg::memory::Scratch;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::View;
use crate::pg::{Code, Error, Oid, catalog, constraints, identity, settings, subtransaction, text};
use rustc_hash::FxHashMap;
use std::cell::Cell;
use std::iter::Peekable;
use std::rc::Rc;

/// Whose rights the writes have.
#[derive(Clone, Copy)]
pub struct Authority {
    /// In place of each statement's own role.
    pub actor: Option<Oid>,
    /// Privileges and policies apply.
    pub authorize: bool,
}

const MAX_PLANS: usize = 256;

/// All that a statement's plan depends on.
type PlanKey = (
    Oid,
    Vec<u8>,
    Vec<(Op, Option<Oid>, Vec<String>, Vec<String>, Option<Oid>, Option<Oid>, bool)>,
);

struct Replay<'a> {
    log: &'a Log,
    resolutions: Resolutions,
    trigger_made: TriggerMade<'a>,
    authority: Authority,
    /// The branch that a rebase is building.
    building: Option<Content>,
    steering: Replaying,
    plans: FxHashMap<PlanKey, Rc<Planned>>,
    /// A statement that fires no trigger stays open for the next one like it.
    open: Option<Running>,
    /// The id of those in force, and the role that they were taken on for.
    settings: Option<(i64, Oid, Oid)>,
    may_have_deferred: bool,
    at: &'a Cell<Option<Suspects>>,
    /// The caller's, for a write that runs as a role that did not choose the logged one.
    search_path: String,
    replayed: i64,
    memory: Scratch,
}

/// `recorded` is where the current side records the writes, if it does. Returns how many entries ran.
pub fn replay(
    content: Content,
    recorded: Option<Content>,
    resolutions: Resolutions,
    authority: Authority,
) -> i64 {
    let at = Cell::new(None);
    let outcome = subtransaction(|| {
        let log = Log::open(content, View::now());
        let mut replay = Replay {
            log: &log,
            resolutions,
            trigger_made: TriggerMade::new(&log, recorded),
            authority,
            building: recorded.filter(|_| session::in_branch()),
            steering: Replaying::begin(),
            plans: FxHashMap::default(),
            open: None,
            settings: None,
            may_have_deferred: false,
            at: &at,
            search_path: settings::peek(c"search_path", |path| text::decode(path.to_bytes())),
            replayed: 0,
            memory: Scratch::new(),
        };
        settings::scoped(|| replay.transactions());
        replay.replayed
    });
    outcome.unwrap_or_else(|error| failure::report(content, at.get(), error))
}

impl Replay<'_> {
    fn transactions(&mut self) {
        // The declared modes are out of reach once the caller has set others, and deferring never fails too soon.
        let (log, must_defer) = (self.log, constraints::have_been_set());
        for transaction in log.transactions() {
            if must_defer {
                self.close();
                constraints::set(&[], true);
                self.may_have_deferred = true;
            }
            let mut statements = log
                .statements(Some(transaction.id))
                .filter(|statement| !statement.nested)
                .peekable();
            while let Some(statement) = statements.next() {
                self.statement(statement, &mut statements);
            }
            let role = self.authority.actor.unwrap_or(transaction.actor);
            if std::mem::take(&mut self.may_have_deferred) {
                self.close();
                self.at.set(Some(Suspects {
                    txn: transaction.id,
                    first_seq: 0,
                    last_seq: i32::MAX,
                    role,
                }));
                identity::as_role(role, constraints::end_stretch);
                // A trigger may have changed one.
                self.settings = None;
            }
            self.building.inspect(|&building| transaction::commit_as(building, role));
        }
        self.close();
    }

    fn close(&mut self) {
        self.open.take().into_iter().for_each(Running::finish);
    }

    fn take_on_settings(&mut self, statement: &Statement) {
        let wanted = (statement.settings, statement.actor, identity::current_user());
        if self.settings.replace(wanted) != Some(wanted) {
            self.close();
            let search_path =
                (identity::current_user() != statement.actor).then_some(self.search_path.as_str());
            log::settings::apply(self.log.content, statement.settings, search_path);
        }
    }

    /// `later` are the transaction's other statements. Those that began while this one ran, as a function's do,
    /// run between the same two of its rows.
    fn statement(
        &mut self,
        mut statement: Statement,
        later: &mut Peekable<impl Iterator<Item = Statement>>,
    ) {
        let role = self.authority.actor.unwrap_or(statement.actor);
        let (at, txn) = (self.at, statement.txn);
        let suspect =
            |first_seq, last_seq| at.set(Some(Suspects { txn, first_seq, last_seq, role }));
        suspect(statement.first_seq, statement.last_seq);
        identity::as_role(role, || {
            self.take_on_settings(&statement);
            if let Some(deferred) = statement.parts[0].defers_constraints() {
                return self.set_constraints(&statement.parts[0], deferred);
            }
            // Only a rebase gets here with what a migration has dropped, and leaves it out.
            statement.parts.retain(|part| {
                part.target.is_some() && (part.op != Op::Update || !part.assigned.is_empty())
            });
            if statement.parts.is_empty() {
                return;
            }
            let (log, scratch) = (self.log, Scratch::new());
            let (mut running, mut entries) =
                (self.start(&statement, role), log.entries(&statement));
            let mut owed: i64 = statement.parts.iter().map(|part| part.entries).sum();
            loop {
                let entry = entries.next();
                let before = entry.as_ref().map_or(statement.last_seq, |entry| entry.seq);
                while let Some(inner) = later.next_if(|inner| inner.first_seq <= before) {
                    self.statement(inner, later);
                    self.close();
                    self.take_on_settings(&statement);
                }
                let Some(entry) = entry else { break };
                owed -= i64::from(entry.outcome != Outcome::Conflicted);
                suspect(entry.seq, entry.seq);
                scratch.fresh(|| self.entry(&mut running, &statement, &entry));
            }
            suspect(statement.first_seq, statement.last_seq);
            // A rebase is the way to leave out what a migration has dropped.
            if owed != 0 && self.building.is_none() {
                refuse_damaged_log();
            }
            self.steering.steer(Steering::default());
            if running.run.is_plain() && self.building.is_none() {
                self.open = Some(running);
            } else {
                self.may_have_deferred = true;
                running.finish();
            }
        });
    }

    fn set_constraints(&mut self, part: &Part, deferred: bool) {
        self.close();
        self.may_have_deferred = true;
        self.building
            .inspect(|&building| recorder::begin(0, building, vec![(0, part.clone())], true));
        constraints::set(&part.assigned, deferred);
        recorder::end(0);
    }

    fn start(&mut self, statement: &Statement, role: Oid) -> Running {
        let describe = |part: &Part| {
            (
                part.op,
                part.target,
                part.assigned.clone(),
                part.added.clone(),
                part.checked_as,
                part.via,
                part.selects,
            )
        };
        let key = (
            role,
            settings::peek(c"search_path", |path| path.to_bytes().to_vec()),
            statement.parts.iter().map(describe).collect(),
        );
        let known = self.plans.get(&key).cloned();
        if let Some(running) = self
            .open
            .take_if(|open| known.as_ref().is_some_and(|known| Rc::ptr_eq(known, &open.planned)))
        {
            running.run.next_command();
            return running;
        }
        self.close();
        let planned = known.unwrap_or_else(|| {
            let planned = Rc::new(self.memory.keep(|| self.plan(statement, role)));
            if self.plans.len() >= MAX_PLANS {
                self.plans.clear();
            }
            self.plans.insert(key, planned.clone());
            planned
        });
        if self.building.is_some() {
            recorder::next_comes_from((statement.at, statement.parts.clone()));
        }
        self.memory.keep(|| Running::start(planned))
    }

    fn plan(&self, statement: &Statement, role: Oid) -> Planned {
        if identity::role_name(role).is_none() {
            denied(
                "the role that made the write has been dropped",
                "Merge with another role as the actor.",
            )
            .raise();
        }
        let open = |part: &Part| {
            part.target
                .and_then(|target| Open::new(target, Lock::Write))
                .unwrap_or_else(|| row_is_missing("its table has been dropped"))
        };
        let targets: Vec<Open> = statement.parts.iter().map(open).collect();
        let write = |(part, target): (&Part, &Open)| {
            if self.authority.authorize {
                require_access(role, part, target.oid());
            }
            let mut columns = target.columns();
            columns.retain(|column| part.gives(column));
            let named = columns
                .iter()
                .filter(|column| part.assigned.contains(&column.name))
                .map(|column| column.position)
                .collect();
            let checked_as =
                if self.authority.authorize { part.checked_as } else { Some(identity::OWNER) };
            Write {
                op: part.op,
                target: **target,
                columns,
                named,
                checked_as,
                selects: part.selects,
            }
        };
        let writes: Vec<Write> = statement.parts.iter().zip(&targets).map(write).collect();
        Planned::new(&writes)
    }

    fn entry(&mut self, running: &mut Running, statement: &Statement, entry: &Entry) {
        let (storage, (write, part)) = (&*entry.storage, statement.part(entry.step));

        if self.resolutions.skips(statement.txn, entry) {
            return;
        }
        let (relation, mut row) = (storage.table.oid(), entry.input.clone());
        let mut steering = Steering {
            number: storage.number(&row),
            stands_in: entry.outcome == Outcome::Diverted,
            ..Steering::default()
        };
        let subject = match part.op {
            Op::Insert if statement.triggered => {
                let has_triggers = storage
                    .table
                    .triggers()
                    .iter()
                    .any(|trigger| trigger.runs_before_inserting_a_row());
                steering.suppress = entry.outcome == Outcome::Conflicted;
                if steering.suppress && !has_triggers {
                    return;
                }
                for column in storage
                    .key_columns()
                    .filter(|column| !column.generated && entry.outcome == Outcome::Written)
                {
                    let kept = entry.written()[column.position];
                    // A trigger that fills in a missing key finds it there, and its other effects agree with it.
                    row[column.position] =
                        if has_triggers { row[column.position].or(kept) } else { kept };
                    steering.key.push((column.name.clone(), kept));
                }
                Subject::None
            }
            Op::Insert => {
                steering.key.extend(
                    storage
                        .key_columns()
                        .filter(|column| !column.generated && storage.table.has_triggers())
                        .map(|column| (column.name.clone(), row[column.position])),
                );
                Subject::None
            }
            _ if storage.table.is_view() => Subject::OfView(entry.old()),
            _ if !self.trigger_made.is_trusted(statement.txn, entry) => row_is_missing(
                "a trigger made its row in the branch, and has not made it under the same key again",
            ),
            _ if !storage.has_key() => Subject::At(
                relation,
                self.steering
                    .locate(relation, steering.number)
                    .unwrap_or_else(|| row_is_missing("its row is not there")),
            ),
            _ => {
                let (tid, current) = running
                    .finder
                    .find(storage, entry.old())
                    .unwrap_or_else(|| row_is_missing("its row is not there"));
                if let Some(positions) = self.resolutions.mains_columns(self.log, entry) {
                    positions.iter().for_each(|&position| row[position] = current[position]);
                }
                Subject::At(relation, tid)
            }
        };
        self.steering.steer(steering);
        running.feed(write, storage, &row, subject);
        self.replayed += i64::from(entry.outcome != Outcome::Conflicted);
    }
}

fn refuse_damaged_log() -> ! {
    let message = "the branch's storage does not have exactly the rows that the statement wrote";
    Error::new(Code::INTERNAL, message).raise()
}

/// The executor checks the rights to the table. These are those that it took to name it, or the view before it.
fn require_access(role: Oid, part: &Part, target: Oid) {
    let refuse =
        |what: String| Error::new(Code::DENIED, format!("permission denied for {what}")).raise();
    if let Some(view) =
        part.via.filter(|&view| !catalog::has_any_column_privilege(role, view, part.op.privilege()))
    {
        refuse(format!("view {}", catalog::relation_name(view)));
    }
    let named = part.via.or(part.checked_as.is_none().then_some(target));
    if let Some(named) = named.filter(|&named| !catalog::may_use_schema_of(role, named)) {
        refuse(format!("the schema of {}", catalog::relation_name(named)));
    }
}
