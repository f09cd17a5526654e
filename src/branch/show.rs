//! A branch as a person reads it in psql: what it is, then for each table its totals and its first rows.

use super::diff::{Change, Diff};
use super::log::{self, settings};
use super::record::Branch;
use super::report::reading;
use super::viewer::Lens;
use crate::pg::column::Column;
use crate::pg::value::Value;
use crate::pg::{Oid, catalog, identity, text};
use std::collections::BTreeSet;

const VALUE_WIDTH: usize = 60;

#[derive(Default)]
struct Section {
    relation: Oid,
    /// Created, updated, deleted.
    counts: [u64; 3],
    /// How many rows each column changed in, in order of appearance.
    columns: Vec<(String, u64)>,
    shown: u64,
    lines: Vec<String>,
}

pub fn lines(branch: &Branch, max_rows: u64) -> Vec<String> {
    reading(branch, |branch, view, viewer| {
        let (diff, mut sections, mut hidden) = (Diff::of(branch, view), Vec::<Section>::new(), 0);
        diff.for_each(|change| {
            let is_whole = |(_, shown): &(_, Change)| shown.kind() == change.kind();
            let Some((lens, change)) = viewer.change(&change).filter(is_whole) else {
                return hidden += 1;
            };
            let place = sections
                .iter()
                .rposition(|section| section.relation == lens.relation)
                .unwrap_or_else(|| {
                    sections.push(Section { relation: lens.relation, ..Default::default() });
                    sections.len() - 1
                });
            sections[place].add(&lens, &change, max_rows);
        });
        let mut lines = heading(branch, diff.len() as u64);
        sections.into_iter().for_each(|section| section.write(&mut lines));
        let notes = [
            (diff.cancelled, "written, with no change in the end"),
            (hidden, "changed that you may not see"),
        ];
        for (rows, note) in notes.into_iter().filter(|&(rows, _)| rows > 0) {
            lines.extend([String::new(), format!("{} {note}", count(rows, "row"))]);
        }
        lines.iter().map(|line| text::printable(line)).collect()
    })
}

fn heading(branch: &Branch, changed: u64) -> Vec<String> {
    let mut lines = vec![format!(
        "Branch {} ({}): {} changed",
        branch.name,
        branch.status.name(),
        count(changed, "row")
    )];
    let writers = log::shapes(branch.content)
        .into_iter()
        .filter(|shape| !shape.nested)
        .map(|shape| shape.actor);
    let writers: BTreeSet<String> = writers
        .map(|role| identity::role_name(role).unwrap_or_else(|| "a dropped role".to_owned()))
        .collect();
    let list =
        |names: BTreeSet<String>| (!names.is_empty()).then(|| Vec::from_iter(names).join(", "));
    let facts = [
        ("Written by", list(writers)),
        ("Proposed by", branch.proposal()),
        ("Settings", list(settings::names(branch.content))),
        ("Digest", branch.digest.clone()),
        ("Cannot merge", branch.problem.clone()),
    ];
    lines.extend(facts.into_iter().filter_map(|(label, fact)| Some(format!("{label}: {}", fact?))));
    lines
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl Section {
    fn add(&mut self, lens: &Lens, change: &Change, max_rows: u64) {
        let kind = usize::from(change.before.is_some()) + usize::from(change.after.is_none());
        self.counts[kind] += 1;
        let differs = |column: &&Column| {
            change.before.zip(change.after).is_some_and(|(old, new)| {
                !column.same_value(old[column.position], new[column.position])
            })
        };
        let changed: Vec<&Column> = lens.columns.iter().filter(differs).collect();
        for column in &changed {
            match self.columns.iter_mut().find(|(name, _)| *name == column.name) {
                Some((_, rows)) => *rows += 1,
                None => self.columns.push((column.name.clone(), 1)),
            }
        }
        // Each kind gets its share, so that a few deletes cannot hide behind many updates.
        if self.counts[kind] > max_rows {
            return;
        }
        self.shown += 1;
        let row = change.row();
        let pair = |column: &Column| {
            format!("{}: {}", column.name, clip(&column.json(row[column.position]), 0))
        };
        let key: Vec<String> = lens
            .key_columns()
            .map(|column| format!("{}={}", column.name, column.json(row[column.position])))
            .collect();
        let is_worth_showing = |column: &&Column| {
            row[column.position].is_some()
                && lens.key_columns().all(|key| key.position != column.position)
        };
        let details: Vec<String> = match change.before.zip(change.after) {
            Some((old, new)) => changed.iter().map(|column| transition(column, old, new)).collect(),
            None => lens.columns.iter().filter(is_worth_showing).map(pair).collect(),
        };
        let start = format!("  {} {}", ["+", "~", "-"][kind], key.join(" "));
        if start.len() + details.iter().map(|detail| detail.chars().count() + 2).sum::<usize>()
            <= 100
        {
            self.lines.push(format!("{start}  {}", details.join(", ")).trim_end().to_owned());
        } else {
            self.lines.push(start);
            self.lines.extend(details.iter().map(|detail| format!("      {detail}")));
        }
    }

    fn write(self, lines: &mut Vec<String>) {
        let kinds = self
            .counts
            .iter()
            .zip(["created", "updated", "deleted"])
            .filter(|(rows, _)| **rows > 0);
        let totals: Vec<String> = kinds.map(|(rows, kind)| format!("{rows} {kind}")).collect();
        lines.extend([
            String::new(),
            format!("{}: {}", catalog::display_name(self.relation), totals.join(", ")),
        ]);
        let unshown = self.counts.iter().sum::<u64>() - self.shown;
        if unshown > 0 && !self.columns.is_empty() {
            let columns: Vec<String> = self
                .columns
                .iter()
                .map(|(name, rows)| format!("{name} in {}", count(*rows, "row")))
                .collect();
            lines.push(format!("  changed: {}", columns.join(", ")));
        }
        lines.extend(self.lines);
        lines.extend(
            (unshown > 0)
                .then(|| format!("  … and {unshown} more: raise max_rows, or query ramal_diff")),
        );
    }
}

/// Long values are shown from just before the place where they part.
fn transition(column: &Column, old: &[Value], new: &[Value]) -> String {
    let (old, new) = (column.json(old[column.position]), column.json(new[column.position]));
    let shared = old.chars().zip(new.chars()).take_while(|(a, b)| a == b).count();
    let start = if shared > VALUE_WIDTH - 20 { shared - 20 } else { 0 };
    format!("{}: {} → {}", column.name, clip(&old, start), clip(&new, start))
}

fn clip(value: &str, start: usize) -> String {
    let length = value.chars().count();
    let end = if length > start + VALUE_WIDTH {
        format!("… ({length} characters)")
    } else {
        String::new()
    };
    format!(
        "{}{}{end}",
        if start > 0 { "…" } else { "" },
        value.chars().skip(start).take(VALUE_WIDTH).collect::<String>()
    )
}
