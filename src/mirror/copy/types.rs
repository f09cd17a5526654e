//! Work on whole types: creating, altering and emptying them, a page of records at a time.

use crate::arcadedb::{Body, Language, Rid, Rids, Schema, Type, sql_name};
use crate::mirror::fault::Result;
use crate::mirror::model::is_orphan_label;
use crate::mirror::plan::Layout;
use crate::mirror::sink::Sink;
use std::collections::BTreeMap;

const PAGE: usize = 5_000;
const STATEMENTS_A_SCRIPT: usize = 500;

pub fn for_each_page(
    sink: &mut Sink,
    name: &str,
    mut visit: impl FnMut(&mut Sink, &[Rid]) -> Result<()>,
) -> Result<()> {
    records_of(sink, name)?.pages(PAGE).try_for_each(|page| visit(sink, &page))
}

fn records_of(sink: &mut Sink, name: &str) -> Result<Rids> {
    let names = [name.to_owned()];
    sink.call(move |client| Ok(client.rids(&names)?))
}

/// Vertices take their edges with them.
pub fn delete(sink: &mut Sink, records: &Rids) -> Result<()> {
    records
        .pages(PAGE)
        .try_for_each(|page| write(sink, &format!("DELETE FROM {}", Rid::list(&page))))
}

pub fn empty(sink: &mut Sink, name: &str) -> Result<()> {
    let records = records_of(sink, name)?;
    delete(sink, &records)
}

/// A table's type stays, empty, with whatever indexes its users gave it.
pub fn remove_type(sink: &mut Sink, found: &Type) -> Result<()> {
    empty(sink, &found.name)?;
    if is_orphan_label(&found.name) { alter(sink, &[drop_type(&found.name)]) } else { Ok(()) }
}

/// Creates the types that are not there, or are of another kind, and reads the schema again.
pub fn create_missing(sink: &mut Sink, layouts: &[Layout], schema: &mut Schema) -> Result<()> {
    let mut statements = Vec::new();
    for layout in
        layouts.iter().map(|layout| (&layout.name, layout)).collect::<BTreeMap<_, _>>().values()
    {
        match schema.get(&layout.name) {
            Some(found) if found.kind == layout.kind => continue,
            Some(_) => {
                empty(sink, &layout.name)?;
                statements.push(drop_type(&layout.name));
            }
            None => {}
        }
        statements.extend(layout.migration(None).after);
    }
    if !statements.is_empty() {
        alter(sink, &statements)?;
        *schema = sink.call(|client| Ok(client.schema()?))?;
    }
    Ok(())
}

pub fn migrate(sink: &mut Sink, layout: &Layout, found: &Type) -> Result<()> {
    let migration = layout.migration(Some(found));
    alter(sink, &migration.before)?;
    if !migration.clear.is_empty() {
        let properties = migration
            .clear
            .iter()
            .map(|property| sql_name(property))
            .collect::<Vec<_>>()
            .join(", ");
        for_each_page(sink, &layout.name, |sink, page| {
            write(sink, &format!("UPDATE {} REMOVE {properties}", Rid::list(page)))
        })?;
    }
    alter(sink, &migration.after)
}

fn drop_type(name: &str) -> String {
    format!("DROP TYPE {} UNSAFE", sql_name(name))
}

fn write(sink: &mut Sink, statement: &str) -> Result<()> {
    sink.stage(Body::new(Language::Sql, statement));
    sink.write(&[])
}

/// No transaction covers DDL, so neither does the fence; each statement is safe to repeat after a fresh look.
fn alter(sink: &mut Sink, statements: &[String]) -> Result<()> {
    statements.chunks(STATEMENTS_A_SCRIPT).try_for_each(|statements| {
        let script = Body::new(Language::SqlScript, &statements.join(";\n"));
        sink.call(move |client| Ok(client.run(&script, None)?))
    })
}
