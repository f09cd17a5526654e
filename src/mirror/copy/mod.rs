//! Closing the gap between the graph and the model: the first copy, a new table, DDL, a resync.
//!
//! It takes a snapshot at an exact position, streams what is up to date to that position, and copies the rest from
//! the snapshot. The ledger says what is stale before anything is touched, so after a crash it just runs again.
//! A type with records is overwritten and then swept, and so is never empty on the way.

mod rows;
mod types;

pub use rows::{Found, Source};
pub use types::remove_type;

use super::board::{Phase, Post};
use super::decode::{Position, Reader, Snapshot, slot};
use super::fault::{Fault, Op, Reason, Result};
use super::ledger::{Gap, Ledger};
use super::model::{Catalog, Link, Model};
use super::plan::{Batch, Change, Clause, Layout, Planner, Rows, Scope};
use super::progress::{Progress, Stage};
use super::sink::{Contents, Sink};
use super::stream::Stream;
use super::{catalog, control};
use crate::arcadedb::{Client, Schema};
use crate::pg::wal::Lsn;
use crate::pg::{faults, worker};
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// The least time between records of which tables are done.
const LEDGER_INTERVAL: Duration = Duration::from_secs(2);
/// How long the stream stands still for running transactions before it goes on without the tables to be copied.
const BRIDGE_AFTER: Duration = Duration::from_millis(500);

pub struct Copy<'a> {
    pub sink: &'a mut Sink,
    pub ledger: &'a mut Ledger,
    pub progress: &'a mut Progress,
    pub post: &'static Post,
    pub suspect_until: Lsn,
    /// The model that it works to, once it has one.
    pub model: &'a mut Option<Model>,
}

impl Copy<'_> {
    pub fn run(mut self) -> Result<()> {
        let afresh = self.ledger.afresh;
        if afresh {
            slot::drop_if_exists(worker::database());
        }
        let post = self.post;
        post.update(|details| details.is_awaiting_snapshot = true);
        let _waiting = scopeguard::guard((), |()| {
            _ = post.update(|details| details.is_awaiting_snapshot = false)
        });
        self.outwait_transactions()?;
        slot::with_exact_snapshot(afresh, |snapshot, position| {
            self.post.update(|details| details.is_awaiting_snapshot = false);
            let catalog = worker::without_keeping_locks(|| {
                control::extension()
                    .filter(|_| control::has_mappings())
                    .map(|_| catalog::as_of_snapshot())
            });
            let catalog = catalog.ok_or(Reason::Interrupted)?;
            let model = self.adopt(&catalog)?;
            self.close_gap(&model, snapshot, catalog.files(), position)
        })
    }

    /// A new slot would wait for them too, but deaf to all else.
    fn outwait_transactions(&mut self) -> Result<()> {
        let (have_ended, start) = (worker::watch_running_transactions(), Instant::now());
        while !have_ended() {
            self.sink.attend()?;
            if self.ledger.afresh || start.elapsed() < BRIDGE_AFTER {
                self.sink.sleep(
                    start.elapsed().clamp(Duration::from_millis(1), Duration::from_millis(50)),
                );
                continue;
            }
            let catalog = catalog::if_installed().ok_or(Reason::Interrupted)?;
            let model = self.adopt(&catalog)?;
            let (gap, _) = self.announce(&model, None)?;
            let stream = Stream::new(
                worker::transaction(Reader::open),
                &model,
                self.sink,
                self.ledger,
                self.post,
            );
            stream.suspect_until(self.suspect_until).bridge(&gap, catalog.horizon, &have_ended)?;
        }
        Ok(())
    }

    /// The worker deals with a model that is empty or has flaws.
    fn adopt(&mut self, catalog: &Catalog) -> Result<Model> {
        let model = self.model.insert(Model::derive(catalog));
        if model.tables.is_empty() || !model.flawed.is_empty() {
            Err(Reason::Interrupted.into())
        } else {
            Ok(model.clone())
        }
    }

    /// Records in the graph what is about to go stale. A new slot begins at `new_slot`.
    fn announce(&mut self, model: &Model, new_slot: Option<Lsn>) -> Result<(Gap, Schema)> {
        let schema = self.sink.call(|client| Ok(client.schema()?))?;
        self.ledger.check_labels(model, &schema)?;
        let gap = self.ledger.gap(model, &schema);
        self.progress.begin(model, &gap.current.tables);
        self.ledger.mark_stale(model, &gap.current);
        self.ledger.mark_retired_stale(&gap);
        (self.ledger.afresh, self.sink.complete) = (false, false);
        self.sink.stage_ledger(self.ledger);
        let start =
            new_slot.map_or(self.sink.position(), |end| Position { end, ..Position::default() });
        self.sink.commit(&[], start, Contents::default())?;
        self.sink.finish()?;
        self.post.set_phase(Phase::Copying);
        Ok((gap, schema))
    }

    fn close_gap(
        &mut self,
        model: &Model,
        snapshot: &Snapshot,
        files: rows::Files,
        position: Lsn,
    ) -> Result<()> {
        let afresh = self.ledger.afresh;
        let (mut gap, schema) = self.announce(model, afresh.then_some(position))?;
        if !afresh {
            let stream = Stream::new(Reader::open(), model, self.sink, self.ledger, self.post);
            gap.current = stream.suspect_until(self.suspect_until).drain(&gap, position)?;
            self.progress.begin(model, &gap.current.tables);
        }

        self.retire(&gap, &schema)?;
        let mut source = Source::new(model, snapshot, files);
        self.copy_stale(model, &mut source, gap.current.clone())?;
        self.add_new_leaves(model, &mut source, &gap)?;
        model.tables.iter().for_each(|table| self.ledger.mark_copied(table));
        self.sink.complete = true;
        self.record()?;
        self.sink.finish()
    }

    fn record(&mut self) -> Result<()> {
        self.sink.stage_ledger(self.ledger);
        self.sink.write(&[])
    }

    fn retire(&mut self, gap: &Gap, schema: &Schema) -> Result<()> {
        for (child, label) in &gap.retired_links {
            if schema.contains_key(child)
                && schema.contains_key(label)
                && !gap.retired_types.contains(child)
            {
                types::for_each_page(self.sink, child, |sink, page| {
                    sink.write(&[Clause::detach(label, page)])
                })?;
            }
        }
        for found in gap.retired_types.iter().filter_map(|name| schema.get(name)) {
            remove_type(self.sink, found)?;
        }
        self.ledger.forget_retired(gap);
        Ok(())
    }

    /// Brings every type's schema up to date, and the rows and edges of all outside `current`.
    fn copy_stale(&mut self, model: &Model, source: &mut Source, mut current: Scope) -> Result<()> {
        let mut schema = self.sink.call(|client| Ok(client.schema()?))?;
        let mut layouts: Vec<Layout> = model.links.iter().map(Layout::of_link).collect();
        layouts.extend((0..model.tables.len()).flat_map(|index| Layout::of_table(model, index)));
        types::create_missing(self.sink, &layouts, &mut schema)?;

        let mut recorded = Instant::now();
        for (index, table) in model.tables.iter().enumerate() {
            let during_copy = |fault: Fault| fault.on(table.relation).during(Op::Copy);
            for layout in Layout::of_table(model, index) {
                types::migrate(self.sink, &layout, &schema[&layout.name]).map_err(during_copy)?;
            }
            if !current.tables[index] {
                let is_empty = table.type_names().iter().all(|name| schema[name].records == 0);
                match is_empty {
                    true => self.fill(model, source, index, &mut current),
                    false => self.overwrite(model, source, index),
                }
                .map_err(during_copy)?;
                current.tables[index] = true;
                self.ledger.mark_copied(table);
            }
            if recorded.elapsed() > LEDGER_INTERVAL {
                self.record()?;
                recorded = Instant::now();
            }
        }

        let planner = Planner::new(model, Scope::uniform(model, false));
        for (index, table) in model.tables.iter().enumerate() {
            let stale = model
                .links
                .iter()
                .zip(&current.links)
                .filter(|(link, current)| link.child == index && !**current);
            let stale: Vec<&Link> = stale.map(|(link, _)| link).collect();
            if !stale.is_empty() {
                types::for_each_page(self.sink, &table.label, |sink, page| {
                    sink.write(&[planner.relink(&stale, page)])
                })?;
            }
        }
        model.links.iter().for_each(|link| self.ledger.mark_linked(model, link));
        Ok(())
    }

    /// Inserts a table into its empty type, with the edges to those parents that are there already.
    fn fill(
        &mut self,
        model: &Model,
        source: &mut Source,
        index: usize,
        current: &mut Scope,
    ) -> Result<()> {
        let mut scope = Scope::uniform(model, false);
        for (number, link) in model.links.iter().enumerate() {
            scope.links[number] = link.child == index && link.to.parent < index;
            current.links[number] |= scope.links[number];
        }
        let planner = Planner::new(model, scope);
        let send = |sink: &mut Sink, rows: Rows| match rows.are_records() {
            true => sink.insert(planner.create(index, rows)),
            false => sink.write(&[planner.create(index, rows)]),
        };
        self.send_rows(model, source, index, &planner.for_many_new(index), send).map(drop)
    }

    fn overwrite(&mut self, model: &Model, source: &mut Source, index: usize) -> Result<()> {
        let (table, planner) =
            (&model.tables[index], Planner::new(model, Scope::uniform(model, false)));
        let names = table.type_names();
        // Rows that wait for a parent are few, and may have one by now.
        names[1..].iter().try_for_each(|orphans| types::empty(self.sink, orphans))?;
        let rows = self.send_rows(model, source, index, &Rows::default(), |sink, rows| {
            sink.write(&[planner.replace(index, rows)])
        })?;

        let count = move |client: &Client| {
            Ok(names.iter().map(|name| client.count(name)).sum::<std::result::Result<u64, _>>()?)
        };
        if self.sink.call(count)? == rows {
            return Ok(());
        }
        let names = table.type_names();
        let mut strays = self.sink.call(move |client| Ok(client.rids(&names)?))?;
        source.read(index, true, &Rows::default(), &mut |rows| {
            let queries = planner.locate(index, &rows, false);
            let found = self.sink.call(move |client| Found::query(client, &queries))?;
            // Of two edges for one row, the second stays a stray.
            let mut seen = HashSet::new();
            let firsts = found.iter().filter(|found| seen.insert(found.position));
            firsts.for_each(|found| strays.remove(found.rid));
            Ok(())
        })?;
        types::delete(self.sink, &strays)
    }

    fn send_rows(
        &mut self,
        model: &Model,
        source: &mut Source,
        index: usize,
        empty: &Rows,
        send: impl Fn(&mut Sink, Rows) -> Result<()>,
    ) -> Result<u64> {
        let (table, mut sent) = (&model.tables[index], 0);
        self.progress.note(table, Stage::Copying, 0);
        source.read(index, false, empty, &mut |rows| {
            sent += rows.len() as u64;
            send(self.sink, rows)?;
            self.progress.note(table, Stage::Copying, sent);
            faults::point("mirror_mid_copy");
            self.sink.attend()
        })?;
        // A refusal must come while this is still the table that it will be blamed on.
        self.sink.finish()?;
        self.progress.note(table, Stage::Streaming, sent);
        Ok(sent)
    }

    /// A partition that joins a table needs no copy of the others: its rows are inserts like any other.
    fn add_new_leaves(&mut self, model: &Model, source: &mut Source, gap: &Gap) -> Result<()> {
        let (planner, mut stale) =
            (Planner::new(model, Scope::uniform(model, true)), self.ledger.clone());
        for (index, table) in
            model.tables.iter().enumerate().filter(|(index, _)| gap.current.tables[*index])
        {
            for leaf in table.leaves.iter().filter(|leaf| gap.new_leaves.contains(&leaf.relation)) {
                // If this is cut short, nothing tells how far it got.
                stale.mark_relation_stale(table.relation);
                self.sink.stage_ledger(&stale);
                let mut batch = Batch::default();
                let read = source.read_leaf(leaf.relation, false, &mut |row, _| {
                    batch.add(index, table.identity(), Change::Insert(row.clone()));
                    batch.keep();
                    if batch.is_full() {
                        self.sink.write(&planner.clauses(&batch.take()))
                    } else {
                        Ok(())
                    }
                });
                read.map_err(|fault| fault.on(table.relation).during(Op::Copy))?;
                self.sink.write(&planner.clauses(&batch))?;
            }
        }
        Ok(())
    }
}
