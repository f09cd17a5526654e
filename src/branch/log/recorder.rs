//! Turns what the executor does in a branch into statements and entries.
//!
//! A row reaches the table after its BEFORE triggers, or never. So what the first trigger saw waits here, as
//! *pending*, until the row is written, the next row begins, or the statement ends.

use super::entry::{self, Images, Outcome};
use super::{Op, Part, Statement, settings, transaction};
use crate::branch::errors::unsupported;
use crate::branch::record::Content;
use crate::branch::storage::{LIVE, Storage, Tag};
use crate::branch::{fingerprint, schema};
use crate::pg::backend::{self, Local, Subtransaction};
use crate::pg::identity;
use crate::pg::tuple::{KeptRow, Row};
use crate::pg::value::{Timestamp, Value};
use std::cell::RefCell;
use std::rc::Rc;

/// A running statement that writes.
struct Frame {
    /// Tells it from the others; the address of its executor.
    owner: usize,
    subtransaction: Subtransaction,
    content: Content,
    statement: Statement,
    /// The plan node that each part belongs to, and the one that is running.
    nodes: Vec<usize>,
    node: usize,
    /// It must run again even if it wrote no row.
    always: bool,
    /// The trigger depth at which the statements that it causes count as top-level ones, if any do.
    top_depth: i32,
    pending: Option<Pending>,
}

struct Pending {
    storage: Rc<Storage>,
    op: Op,
    seq: i32,
    step: i32,
    old: Option<KeptRow>,
    old_is_mains: bool,
    input: Option<KeptRow>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    InTriggers,
    PastTriggers,
    /// An update has deleted its row from one partition, to insert it into another.
    Moving,
    MovingInTriggers,
}

/// When a statement first ran, and its parts then, for one that a rebase runs again.
pub type Origin = (Timestamp, Vec<Part>);

static FRAMES: Local<RefCell<Vec<Frame>>> = Local::new(Vec::new());
static ORIGIN: Local<RefCell<Option<Origin>>> = Local::new(None);

pub fn reset() {
    FRAMES.take();
    ORIGIN.take();
}

pub fn abort_from(subtransaction: Subtransaction) {
    FRAMES.borrow_mut().retain(|frame| frame.subtransaction < subtransaction);
    ORIGIN.take();
}

pub fn is_running() -> bool {
    !FRAMES.borrow().is_empty()
}

pub fn next_comes_from(origin: Origin) {
    ORIGIN.replace(Some(origin));
}

fn top_depth() -> i32 {
    FRAMES.borrow().last().map_or(0, |frame| frame.top_depth)
}

/// Whether a statement that began now would be run again by replaying the one that caused it.
pub fn would_be_nested() -> bool {
    backend::trigger_depth() > top_depth()
}

/// `parts` come with their plan nodes. There are none for a statement that writes only outside the branch: it is
/// never replayed, so what its triggers write in the branch is logged as if they were top-level statements.
pub fn begin(owner: usize, content: Content, parts: Vec<(usize, Part)>, always: bool) {
    let nested = would_be_nested();
    let top_depth =
        if parts.is_empty() && !nested { backend::trigger_depth() + 1 } else { top_depth() };
    let (nodes, mut parts): (Vec<usize>, Vec<Part>) = parts.into_iter().unzip();
    let (at, originals) = ORIGIN.take().unwrap_or_else(|| (Timestamp::now(), Vec::new()));
    parts
        .iter_mut()
        .zip(originals)
        .for_each(|(part, original)| (part.action, part.via) = (original.action, original.via));
    parts.iter_mut().for_each(|part| part.step = transaction::next_seq());
    let statement = Statement {
        txn: 0,
        first_seq: parts.first().map_or(0, |part| part.step),
        last_seq: 0,
        nested,
        triggered: false,
        actor: identity::current_user(),
        settings: if nested || parts.is_empty() { 0 } else { settings::capture(content) },
        at,
        parts,
    };
    let (node, subtransaction) = (nodes.first().copied().unwrap_or(0), backend::subtransaction());
    let frame = Frame {
        owner,
        subtransaction,
        content,
        statement,
        nodes,
        node,
        always: always && !nested,
        top_depth,
        pending: None,
    };
    FRAMES.borrow_mut().push(frame);
}

/// Logs the last row, before the AFTER triggers can change what it refers to.
pub fn rows_done(owner: usize) {
    if FRAMES.borrow().last().is_some_and(|frame| frame.owner == owner) {
        with_frame(Frame::settle);
    }
}

pub fn end(owner: usize) {
    let Some(mut frame) = FRAMES.borrow_mut().pop_if(|frame| frame.owner == owner) else { return };
    frame.settle();
    let Frame { mut statement, content, always, .. } = frame;
    statement.parts.retain(|part| always || !part.relations.is_empty());
    if let Some(first) = statement.parts.first() {
        (statement.first_seq, statement.last_seq) = (first.step, transaction::last_seq());
        statement.txn = transaction::id(content);
        statement.write(content, &schema::get().statement.write());
    }
}

/// Says which plan node of the innermost statement is running, and returns the one that was.
pub fn enter_node(node: usize) -> usize {
    FRAMES.borrow_mut().last_mut().map_or(0, |frame| std::mem::replace(&mut frame.node, node))
}

/// Takes the frame off the stack meanwhile, as logging can run statements of ramal's own.
fn with_frame<T>(body: impl FnOnce(&mut Frame) -> T) -> T {
    let frame = FRAMES.borrow_mut().pop().unwrap_or_else(|| refuse_stray_write());
    body(&mut scopeguard::guard(frame, |frame| FRAMES.borrow_mut().push(frame)))
}

fn refuse_stray_write() -> ! {
    unsupported("writing a table other than by a SQL statement").raise()
}

/// Whether the innermost statement is nested. A deferred check runs in none.
pub fn is_nested() -> bool {
    FRAMES.borrow().last().is_some_and(|frame| frame.statement.nested)
}

/// A row is about to meet its table's BEFORE or INSTEAD OF triggers.
pub fn before_triggers(
    storage: &Rc<Storage>,
    op: Op,
    old: Option<(&[Value], bool)>,
    input: Option<&[Value]>,
) {
    with_frame(|frame| {
        frame.statement.triggered = true;
        if let Some(pending) = &mut frame.pending {
            let same_row = |(old, _): (&[Value], bool)| {
                pending.old.as_ref().is_some_and(|kept| storage.compare_keys(kept, old).is_eq())
            };
            match (pending.op, pending.stage, op) {
                (Op::Update, Stage::PastTriggers, Op::Delete)
                    if Rc::ptr_eq(&pending.storage, storage) && old.is_some_and(same_row) =>
                {
                    return;
                }
                (Op::Update, Stage::Moving, Op::Insert) => {
                    pending.take_moved_input(storage, input.expect("an inserted row"));
                    pending.stage = Stage::MovingInTriggers;
                    return;
                }
                _ => frame.settle(),
            }
        }
        let keep = |row: &[Value]| KeptRow::new(*storage.table, row);
        frame.pending = Some(Pending {
            storage: storage.clone(),
            op,
            seq: transaction::next_seq(),
            step: frame.step(op),
            old: old.map(|(row, _)| keep(row)),
            old_is_mains: old.is_some_and(|(_, is_mains)| is_mains),
            input: input.map(keep),
            stage: Stage::InTriggers,
        });
    });
}

pub fn after_triggers(op: Op) {
    with_frame(|frame| match &mut frame.pending {
        Some(pending) if pending.stage == Stage::MovingInTriggers && op == Op::Insert => {
            pending.stage = Stage::Moving
        }
        Some(pending) if pending.stage == Stage::InTriggers && pending.op == op => {
            pending.stage = Stage::PastTriggers
        }
        _ => {}
    });
}

/// An update has deleted its row from this partition; an insert into another follows, unless a trigger stops it.
pub fn moved_out(storage: &Rc<Storage>, old: &[Value]) {
    with_frame(|frame| {
        let (seq, step, input) = frame.claim_pending(storage, Op::Update);
        let old = Some(KeptRow::new(*storage.table, old));
        frame.pending = Some(Pending {
            storage: storage.clone(),
            op: Op::Update,
            seq,
            step,
            old,
            old_is_mains: false,
            input,
            stage: Stage::Moving,
        });
    });
}

/// The tag for a row that is about to go into the twin. It makes the row its own entry, where that says it all.
pub fn tag_for(storage: &Storage, content: Content, old: Option<&[Value]>, new: &[Value]) -> Tag {
    let op = if old.is_some() { Op::Update } else { Op::Insert };
    let step =
        FRAMES.borrow().last().filter(|frame| frame.pending.is_none()).map(|frame| frame.step(op));
    let tag = Tag::new(content, LIVE);
    match step.filter(|_| entry::fits_in_twin(storage, old, new)) {
        Some(step) => {
            Tag { txn: transaction::id(content), seq: transaction::next_seq(), step, ..tag }
        }
        None => tag,
    }
}

/// `new` comes with the tag that [`tag_for`] gave it.
pub fn wrote(storage: &Rc<Storage>, old: Option<&[Value]>, new: Option<(Tag, &[Value])>) {
    with_frame(|frame| {
        if let Some((tag, _)) = new.filter(|(tag, _)| tag.is_entry()) {
            return frame.part(tag.step).count(storage, Outcome::Written);
        }
        let new = new.map(|(_, row)| row);
        let op = match (old, new) {
            (None, _) => Op::Insert,
            (_, None) => Op::Delete,
            _ => Op::Update,
        };
        if let Some(mut moved) =
            frame.pending.take_if(|pending| op == Op::Insert && pending.stage == Stage::Moving)
        {
            let new = new.expect("an inserted row");
            moved.take_moved_input(storage, new);
            let new = moved.reshaped(storage, new);
            let images = Images {
                old: moved.old.as_deref(),
                input: moved.input.as_deref().unwrap_or(&new),
                new: Some(&new),
            };
            return frame.log(&moved.storage, moved.seq, moved.step, Outcome::Written, images);
        }
        let (seq, step, input) = frame.claim_pending(storage, op);
        // Only the written row has the number that stands in for a key.
        let numbered = input.as_ref().zip(new).map(|(input, new)| {
            [&input[..storage.layout.width], &new[storage.layout.width..]].concat()
        });
        let input = numbered.as_deref().or(new).or(old).expect("a written row");
        frame.log(
            storage,
            seq,
            step,
            Outcome::Written,
            Images { old, input, new: new.filter(|_| numbered.is_some()) },
        );
    });
}

impl Frame {
    fn step(&self, op: Op) -> i32 {
        let mut parts = self.statement.parts.iter().zip(&self.nodes);
        let part = parts.find(|&(part, &node)| part.op == op && node == self.node);
        part.unwrap_or_else(|| refuse_stray_write()).0.step
    }

    /// The number, part and input of the row that is being written.
    fn claim_pending(&mut self, storage: &Rc<Storage>, op: Op) -> (i32, i32, Option<KeptRow>) {
        let is_this_row = |pending: &mut Pending| {
            pending.op == op
                && pending.stage == Stage::PastTriggers
                && Rc::ptr_eq(&pending.storage, storage)
        };
        match self.pending.take_if(is_this_row) {
            Some(pending) => (pending.seq, pending.step, pending.input),
            None => {
                self.settle();
                (transaction::next_seq(), self.step(op), None)
            }
        }
    }

    /// Logs a pending row that was not written after all.
    fn settle(&mut self) {
        let Some(pending) = self.pending.take() else { return };
        let outcome = if pending.op == Op::Insert && pending.stage == Stage::PastTriggers {
            Outcome::Conflicted
        } else {
            Outcome::Diverted
        };
        let old = pending.old.as_deref();
        if let Some(old) = old.filter(|_| pending.old_is_mains) {
            fingerprint::keep(&pending.storage, self.content, 0, old);
        }
        if !self.statement.nested {
            let input = pending.input.as_deref().or(old).expect("a row that a trigger saw");
            self.log(
                &pending.storage,
                pending.seq,
                pending.step,
                outcome,
                Images { old, input, new: None },
            );
        }
    }

    fn part(&mut self, step: i32) -> &mut Part {
        let mut parts = self.statement.parts.iter_mut();
        parts.find(|part| part.step == step).expect("a part of this statement")
    }

    fn log(&mut self, storage: &Storage, seq: i32, step: i32, outcome: Outcome, images: Images) {
        let tag =
            Tag { txn: transaction::id(self.content), seq, step, ..Tag::new(self.content, 0) };
        let part = self.part(step);
        entry::write(storage, tag, outcome, images, |column| {
            part.op == Op::Insert || part.assigned.iter().any(|name| name == column)
        });
        part.count(storage, outcome);
    }
}

impl Pending {
    /// A moved row's entry stays with the partition that it left.
    fn reshaped(&self, from: &Storage, row: &[Value]) -> Row {
        let mut reshaped = self.storage.reshaped(from, row);
        let number = self.storage.layout.width;
        reshaped[number] = self.old.as_ref().and_then(|old| old[number]);
        reshaped
    }

    fn take_moved_input(&mut self, from: &Storage, row: &[Value]) {
        if self.input.is_none() {
            self.input = Some(KeptRow::new(*self.storage.table, &self.reshaped(from, row)));
        }
    }
}
