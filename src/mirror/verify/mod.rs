//! Comparing the graph with the tables, while both move.
//!
//! A pass reads the rows under one snapshot, after the graph has caught up with it. A row that changes meanwhile
//! can seem to differ, but not twice in the same version, so only what every pass finds is reported.

mod strays;
mod values;

use super::copy::{Found, Source};
use super::courier::Courier;
use super::decode::Snapshot;
use super::fault::{Reason, Result};
use super::model::{Model, Table};
use super::plan::{Planner, Row, Rows, Scope};
use super::query::{Access, contained};
use super::sink::Connection;
use super::{catalog, limits, status, wait};
use crate::arcadedb::{Body, Language, Rid, Rids, Rights};
use crate::pg::{Code, Error, Oid};
use indexmap::IndexSet;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use strays::{Stray, Strays};

const PASSES: usize = 3;
/// How often a pass begins again because of DDL.
const ATTEMPTS: usize = 10;

#[derive(PartialEq, Eq, Hash)]
pub struct Finding {
    pub relation: u32,
    /// A JSON object.
    pub key: String,
    pub problem: String,
    /// Of the row, or else of the record.
    version: u64,
}

/// Of one table, or of all.
pub fn run(relation: Option<Oid>) -> IndexSet<Finding> {
    let mut findings = compare(relation.map(|relation| BTreeSet::from([relation.to_u32()])));
    for _ in 1..PASSES {
        if !findings.is_empty() {
            let again = compare(Some(findings.iter().map(|finding| finding.relation).collect()));
            findings.retain(|finding| again.contains(finding));
        }
    }
    findings
}

fn compare(relations: Option<BTreeSet<u32>>) -> IndexSet<Finding> {
    for _ in 0..ATTEMPTS {
        let catalog = catalog::latest();
        let model = Model::derive(&catalog);
        wait::for_visible();
        let (access, mut findings) = (Access::after_commits(), IndexSet::new());
        let is_wanted = |index: &usize| {
            relations.as_ref().is_none_or(|wanted| wanted.contains(&model.tables[*index].relation))
        };
        let outcome = access.with_line(Rights::Read, |line| {
            let planner = Planner::new(&model, Scope::uniform(&model, false));
            (0..model.tables.len()).filter(is_wanted).try_for_each(|index| {
                let mut pass =
                    Pass { model: &model, planner: &planner, line, index, findings: &mut findings };
                pass.run(catalog.files()).map_err(|fault| fault.on(model.tables[index].relation))
            })
        });
        match outcome {
            _ if Model::derive(&catalog::latest()) != model => {}
            Err(fault) if fault.reason == Reason::Interrupted => {}
            Err(fault) => status::raise(fault),
            Ok(()) => return findings,
        }
    }
    status::raise(Reason::Interrupted.into())
}

struct Pass<'a> {
    model: &'a Model,
    planner: &'a Planner<'a>,
    line: &'a Courier<Connection>,
    index: usize,
    findings: &'a mut IndexSet<Finding>,
}

impl<'a> Pass<'a> {
    fn table(&self) -> &'a Table {
        &self.model.tables[self.index]
    }

    fn run(&mut self, files: BTreeMap<u32, u32>) -> Result<()> {
        let names = self.table().type_names();
        // Listed before the snapshot, so that a row inserted later is not taken for a stray.
        let mut strays = self.line.call(move |connection| Ok(connection.client.rids(&names)?))?;
        Snapshot::of_commits(|snapshot| {
            wait::for_visible();
            contained(|| {
                let (mut source, mut rows, mut held) =
                    (Source::new(self.model, snapshot, files), Rows::default(), Vec::new());
                let mut check = |pass: &mut Self, rows: &mut Rows, held: &mut Vec<(Row, u64)>| {
                    pass.check(&std::mem::take(rows), &std::mem::take(held))
                        .map(|rids| rids.into_iter().for_each(|rid| strays.remove(rid)))
                };
                for leaf in &self.table().leaves {
                    source.read_leaf(leaf.relation, false, &mut |row, version| {
                        rows.push(row);
                        held.push((row.clone(), version));
                        if rows.is_full() { check(self, &mut rows, &mut held) } else { Ok(()) }
                    })?;
                }
                check(self, &mut rows, &mut held)?;
                self.report_strays(&strays, &mut source)
            })
        })
    }

    /// Returns the records that stand for these rows.
    fn check(&mut self, rows: &Rows, held: &[(Row, u64)]) -> Result<Vec<Rid>> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let (table, queries) = (self.table(), self.planner.locate(self.index, rows, true));
        let mut records: Vec<Option<Found>> = held.iter().map(|_| None).collect();
        // Of two records for one row, the second stays a stray.
        for found in self.line.call(move |connection| Found::query(&connection.client, &queries))? {
            records.get_mut(found.position).map(|record| record.get_or_insert(found));
        }
        let mut rows_by_rid = HashMap::new();
        for (record, held) in records.iter().zip(held) {
            let Some(found) = record else {
                self.report_row(held, "missing".into());
                continue;
            };
            rows_by_rid.insert(found.rid, held);
            let compared = table.properties.iter().zip(&found.values).enumerate();
            let unequal = compared.filter(|(index, (property, value))| {
                !values::are_equal(property, held.0.cell(*index), value.get())
            });
            let names: Vec<&str> = unequal
                .map(|(_, (property, _))| &property.name)
                .chain(&found.foreign_properties)
                .map(String::as_str)
                .collect();
            if !names.is_empty() {
                self.report_row(held, format!("different: {}", names.join(", ")));
            }
        }
        let rids: Vec<Rid> = records.iter().flatten().map(|found| found.rid).collect();
        for link in
            self.model.links.iter().filter(|link| link.child == self.index).collect::<Vec<_>>()
        {
            for (query, problem) in
                self.planner.audit(link, &rids).into_iter().zip(["wrong edge", "missing edge"])
            {
                let children: Vec<HashMap<String, Rid>> =
                    self.line.call(move |connection| connection.query(&query))?;
                for held in
                    children.iter().flat_map(HashMap::values).filter_map(|rid| rows_by_rid.get(rid))
                {
                    self.report_row(held, format!("{problem}: {}", link.label));
                }
            }
        }
        Ok(rids)
    }

    /// Those that have gone since they were listed are no longer found.
    fn report_strays(&mut self, rids: &Rids, source: &mut Source) -> Result<()> {
        let mut strays = Strays::of(self.table());
        for page in rids.pages(5_000) {
            let query = Body::new(Language::Sql, &format!("SELECT FROM {}", Rid::list(&page)));
            let records: Vec<_> = self.line.call(move |connection| connection.query(&query))?;
            records.iter().for_each(|record| strays.add(record));
            check_limit(strays.added);
        }
        // A key that the snapshot lacks may be back, in a record just like the one that was listed.
        if strays.added > 0 {
            source.read_later_keys(self.index, &mut |row| strays.excuse(row))?;
        }
        for Stray { key, version } in strays.into_rest() {
            self.report(self.key(|index| key[index].clone()), "extra".into(), version);
        }
        Ok(())
    }

    fn key(&self, value: impl Fn(usize) -> String) -> String {
        let table = self.table();
        let fields = (0..table.key).map(|index| {
            format!("{}: {}", serde_json::json!(table.properties[index].name), value(index))
        });
        format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
    }

    fn report_row(&mut self, (row, version): &(Row, u64), problem: String) {
        self.report(
            self.key(|index| String::from_utf8_lossy(row.cell(index)).into_owned()),
            problem,
            *version,
        );
    }

    fn report(&mut self, key: String, problem: String, version: u64) {
        self.findings.insert(Finding { relation: self.table().relation, key, problem, version });
        check_limit(self.findings.len());
    }
}

fn check_limit(findings: usize) {
    let limit = limits::findings();
    if findings > limit {
        let message =
            format!("too_many_differences: the graph differs in more than {limit} places");
        Error::new(Code::LIMIT, message).hint("Call ramal_resync().").raise();
    }
}
