//! Running a log again: on main for a merge, or in a new branch for a rebase.
//!
//! Each top-level statement runs as one statement, as its role and under its settings; each transaction's deferred
//! checks run where it ended. All of it is one subtransaction, so the first failure can be reported with its entry.

use super::resolve::{Resolution, Resolutions};
use super::statement::{Planned, Running, row_is_missing};
use super::trigger_made::TriggerMade;
use crate::branch::errors::denied;
use crate::branch::log::{self, Entry, Log, Op, Outcome, Part, Statement, recorder, transaction};
use crate::branch::overlay::steering::{Replaying, Steering};
use crate::branch::record::Content;
use crate::branch::report::for_each_write;
use crate::branch::session;
use crate::pg::error::Caught;
use crate::pg::feed::{Subject, Write};
use crate::pg::memory::Scratch;
use crate::pg::relation::{Lock, Open};
use crate::pg::tuple::View;
use crate::pg::{Code, Error, Oid, catalog, constraints, identity, settings, subtransaction};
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

/// All that a statement's plan depends on.
type PlanKey =
    (Oid, i64, Vec<(Op, Option<Oid>, Vec<String>, Vec<String>, Option<Oid>, Option<Oid>, bool)>);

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
    settings: Option<i64>,
    may_have_deferred: bool,
    /// The entry to blame for a failure: its transaction and its number.
    at: &'a Cell<Option<(i64, i32)>>,
    replayed: i64,
    plan_memory: Scratch,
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
            replayed: 0,
            plan_memory: Scratch::new(),
        };
        settings::scoped(|| replay.transactions());
        replay.replayed
    });
    outcome.unwrap_or_else(|error| {
        let mut blamed = None;
        if let Some((txn, seq)) = at.get().filter(|_| !error.is_passing()) {
            for_each_write(&Log::open(content, View::now()), |index, statement, entry| {
                if blamed.is_none() && statement.txn == txn && entry.seq >= seq {
                    let (part, table) = (
                        statement.part(entry.step).1,
                        catalog::with_ancestors(entry.storage.table.oid())[0],
                    );
                    blamed = Some(Blamed {
                        index,
                        op: part.op.name(),
                        table: catalog::display_name(table),
                        action: part.action.clone(),
                    });
                }
            });
        }
        fail(blamed, error)
    })
}

pub struct Blamed {
    index: i64,
    op: &'static str,
    table: String,
    action: String,
}

/// Only the message goes on: a detail can show values that the entry's role may see and the caller may not.
pub fn fail(blamed: Option<Blamed>, error: Caught) -> ! {
    if error.is_passing() {
        error.rethrow();
    }
    let subject =
        blamed.as_ref().map_or("a statement".to_owned(), |Blamed { index, op, table, .. }| {
            format!("entry {index} ({op} on {table})")
        });
    Error::new(Code::MERGE_FAILED, format!("merge_failed: {subject} failed: {}", error.message))
        .detail(failure_detail(blamed.as_ref(), &error.sqlstate, &error.message))
        .hint("Nothing was written. ramal_log shows the entries; remove the cause on main and try again, or discard the branch.")
        .raise()
}

pub fn failure_detail(blamed: Option<&Blamed>, sqlstate: &str, message: &str) -> String {
    let detail = serde_json::json!({
        "index": blamed.map(|blamed| blamed.index),
        "type": blamed.map(|blamed| blamed.op),
        "resource": blamed.map(|blamed| &blamed.table),
        "action": blamed.map(|blamed| &blamed.action),
        "error": {"sqlstate": sqlstate, "message": message},
    });
    detail.to_string()
}

impl Replay<'_> {
    fn transactions(&mut self) {
        let log = self.log;
        for transaction in log.transactions() {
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

    fn take_on_settings(&mut self, id: i64) {
        if self.settings.replace(id) != Some(id) {
            self.close();
            log::settings::apply(self.log.content, id);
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
        let first = self.at.get().filter(|_| statement.parts.iter().all(|part| part.entries == 0));
        self.at.set(first.or(Some((statement.txn, statement.first_seq))));
        identity::as_role(role, || {
            self.take_on_settings(statement.settings);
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
            loop {
                let entry = entries.next();
                let before = entry.as_ref().map_or(statement.last_seq, |entry| entry.seq);
                while let Some(inner) = later.next_if(|inner| inner.first_seq <= before) {
                    self.statement(inner, later);
                    self.close();
                    self.take_on_settings(statement.settings);
                }
                let Some(entry) = entry else { break };
                self.at.set(Some((statement.txn, entry.seq)));
                scratch.fresh(|| self.entry(&mut running, &statement, &entry));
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
        let key = (role, statement.settings, statement.parts.iter().map(describe).collect());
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
            let planned = Rc::new(self.plan_memory.keep(|| self.plan(statement, role)));
            self.plans.insert(key, planned.clone());
            planned
        });
        if self.building.is_some() {
            recorder::next_comes_from((statement.at, statement.parts.clone()));
        }
        self.plan_memory.keep(|| Running::start(planned))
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
            if let Some(view) = part.via.filter(|&view| {
                self.authority.authorize
                    && !catalog::has_any_column_privilege(role, view, part.op.privilege())
            }) {
                Error::new(
                    Code::DENIED,
                    format!("permission denied for view {}", catalog::relation_name(view)),
                )
                .raise();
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
        Planned::new(targets, &writes)
    }

    fn entry(&mut self, running: &mut Running, statement: &Statement, entry: &Entry) {
        let (storage, (write, part)) = (&*entry.storage, statement.part(entry.step));
        let resolution = self.resolutions.of(self.log, entry, part.op);
        if let Some(Resolution::Skip) = resolution {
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
                if let Some(Resolution::KeepMains(positions)) = resolution {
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
