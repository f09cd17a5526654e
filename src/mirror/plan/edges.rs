//! The steps that keep edges true to foreign keys. Each acts on a vertex `n`, and begins with WITH.

use super::cypher::{self, cells, fields, join, leading, node, only_if, set, with_values};
use crate::arcadedb::cypher_name as name;
use crate::mirror::model::{Form, Link, Model, Reference, Table};

/// A way in which rows point at a table.
#[derive(Clone, Copy)]
pub enum Inbound<'a> {
    Link(&'a Link),
    /// A join table, by position, and one of its ends.
    End(usize, usize),
}

impl<'a> Inbound<'a> {
    pub fn source(self) -> usize {
        match self {
            Self::Link(link) => link.child,
            Self::End(table, _) => table,
        }
    }

    pub fn reference(self, model: &'a Model) -> &'a Reference {
        match self {
            Self::Link(link) => &link.to,
            Self::End(table, end) => &ends(&model.tables[table])[end],
        }
    }

    /// Takes the edges away from the parent `n`, and leaves what they came from waiting.
    pub fn release(self, model: &Model) -> String {
        let source = &model.tables[self.source()];
        match self {
            Self::Link(link) => {
                let mark = set("m", &link.markers, fields("m", &source.names(&link.to.properties)));
                format!(
                    "WITH n MATCH (n)<-[e:{}]-(m:{}) {mark} DELETE e",
                    name(&link.label),
                    name(&source.label)
                )
            }
            Self::End(_, 0) => {
                format!("WITH n MATCH (n)-[e:{}]->() {}", name(&source.label), park(source))
            }
            Self::End(..) => {
                format!("WITH n MATCH (n)<-[e:{}]-() {}", name(&source.label), park(source))
            }
        }
    }

    /// Gives the parent `n` whatever was waiting for it.
    pub fn adopt(self, model: &Model) -> String {
        let (source, to) = (&model.tables[self.source()], self.reference(model));
        let (with, values) =
            with_values("n", fields("n", &model.tables[to.parent].names(&to.referenced)));
        match self {
            Self::Link(link) => {
                let waiting = node("m", &source.label, &link.markers, values);
                format!(
                    "{with} MATCH {waiting} CREATE (m)-[:{}]->(n) {}",
                    name(&link.label),
                    unmark("m", link)
                )
            }
            Self::End(..) => {
                let waiting =
                    node("o", &source.orphan_label(), &source.names(&to.properties), values);
                format!("{with} MATCH {waiting} {}", unpark(model, source))
            }
        }
    }
}

fn unmark(variable: &str, link: &Link) -> String {
    set(variable, &link.markers, std::iter::repeat("null".into()))
}

/// The parent that `to` names by `values`.
fn parent(
    model: &Model,
    variable: &str,
    to: &Reference,
    values: impl IntoIterator<Item = String>,
) -> String {
    let table = &model.tables[to.parent];
    node(variable, &table.label, &table.names(&to.referenced), values)
}

/// Finds the parent `p` of the child `n`, with MATCH or OPTIONAL MATCH. Also returns the key's values.
pub fn find_parent(model: &Model, link: &Link, verb: &str) -> (String, Vec<String>) {
    let (with, values) =
        with_values("n", fields("n", &model.tables[link.child].names(&link.to.properties)));
    (format!("{with} {verb} {}", parent(model, "p", &link.to, values.clone())), values)
}

/// Gives the child `n`, which has no such edge yet, its edge or its marker.
pub fn attach(model: &Model, link: &Link) -> String {
    let (find, values) = find_parent(model, link, "OPTIONAL MATCH");
    let mark = only_if("p IS NULL", &set("n", &link.markers, values));
    format!("{find} {mark} WITH n, p WHERE p IS NOT NULL CREATE (n)-[:{}]->(p)", name(&link.label))
}

/// A list with one boolean for each such edge of the child `n`: whether it leads to the right parent.
pub fn verdicts(model: &Model, link: &Link) -> String {
    let parent = &model.tables[link.to.parent];
    let wanted = fields("n", &model.tables[link.child].names(&link.to.properties));
    let equal = fields("q", &parent.names(&link.to.referenced)).into_iter().zip(wanted);
    let equal = join(equal.map(|(found, wanted)| format!("{found} = {wanted}")), " AND ");
    format!(
        "[(n)-[:{}]->(q) | coalesce(q:{} AND {equal}, false)]",
        name(&link.label),
        name(&parent.label)
    )
}

/// Puts the edge of the child `n` right. One that is right stays: removing it costs the parent's degree.
pub fn mend(model: &Model, link: &Link) -> String {
    let (verdicts, detach) = (verdicts(model, link), detach(&link.label));
    format!(
        "WITH n WHERE {verdicts} <> [true] CALL {{ {detach} }} {} {}",
        unmark("n", link),
        attach(model, link)
    )
}

pub fn detach(label: &str) -> String {
    format!("WITH n MATCH (n)-[e:{}]->() DELETE e", name(label))
}

pub fn ends(join_table: &Table) -> &[Reference; 2] {
    join_table.ends.as_ref().expect("a join table")
}

/// Finds the ends `a` and `b` that a row of a join table names, with MATCH or OPTIONAL MATCH.
pub fn find_ends(model: &Model, table: &Table, verb: &str) -> String {
    let [a, b] = [("a", 0), ("b", 1)].map(|(variable, end)| {
        let to = &ends(table)[end];
        parent(model, variable, to, cells(to.properties.iter().copied()))
    });
    format!("{verb} {a} {verb} {b}")
}

/// Finds the join table's edge from `a` to `b` as `found`, or null, and keeps those two and the variable `kept`,
/// from which the expression `row` gives the row.
///
/// Cypher uses no index on edges: it reads all those of the end that it starts from. So if `a` is a hub, which is
/// asked once for all its rows, it starts from `b` if that has far fewer. A count with a limit is slow, but bounded.
fn find_between(table: &Table, kept: &str, row: &str) -> String {
    const HUB_AND_FEW: [(u32, u32); 2] = [(1_000, 16), (20_000, 400)];
    let label = name(&table.label);
    let from_b = HUB_AND_FEW.map(|(hub, few)| {
        let has_few = format!("size(COLLECT {{ MATCH (b)<--() RETURN 1 LIMIT {few} }}) < {few}");
        format!("WHEN degree < {hub} THEN false WHEN {has_few} THEN true")
    });
    let [spelled0, spelled1] = ["e0", "e1"].map(|edge| where_spelled_as(table, edge, row));
    format!(
        "WITH a, collect([b, {kept}]) AS pairs WITH a, pairs, node.degree.out(a) AS degree \
         UNWIND pairs AS pair WITH a, degree, pair[0] AS b, pair[1] AS {kept} \
         WITH a, b, {kept}, CASE {} ELSE false END AS backwards \
         WITH a, b, {kept}, CASE WHEN NOT backwards THEN a END AS a0, CASE WHEN backwards THEN b END AS b0 \
         OPTIONAL MATCH (a0)-[e0:{label}]->(b) {spelled0} OPTIONAL MATCH (b0)<-[e1:{label}]-(a) {spelled1} \
         WITH a, b, {kept}, coalesce(e0, e1) AS found",
        from_b.join(" ")
    )
}

/// Tells apart rows with the same ends, whose keys differ in a case or a padding that the parent ignores.
fn where_spelled_as(table: &Table, edge: &str, row: &str) -> String {
    let is_loose = |column| {
        let mut forms = table.properties.iter().filter(|p| p.column == column);
        forms.any(|p| matches!(p.form, Form::Lowercase | Form::Unpadded))
    };
    let key = table.properties[..table.key].iter().enumerate();
    let loose = key.filter(|(_, p)| p.form == Form::Text && is_loose(p.column));
    let equal = loose.map(|(cell, p)| format!("{edge}.{} = {row}[{cell}]", name(&p.name)));
    let equal = join(equal, " AND ");
    if equal.is_empty() { equal } else { format!("WHERE {equal}") }
}

/// Finds the edge `e` for a `row` of a join table, and keeps the variable `kept`, which that depends on.
pub fn find_edge(model: &Model, table: &Table, kept: &str, row: &str) -> String {
    format!(
        "{} {} WITH {kept}, found AS e WHERE e IS NOT NULL",
        find_ends(model, table, "MATCH"),
        find_between(table, kept, row)
    )
}

/// Turns the edge `e` into a waiting vertex.
pub fn park(table: &Table) -> String {
    let names = leading(table, table.properties.len());
    format!("CREATE {} DELETE e", node("", &table.orphan_label(), &names, fields("e", &names)))
}

/// Turns the waiting vertex `o` into an edge, if both of its ends are there.
pub fn unpark(model: &Model, table: &Table) -> String {
    let [from, to] = ends(table);
    let wanted = [from, to].map(|end| fields("o", &table.names(&end.properties))).concat();
    let (with, mut values) = with_values("o", wanted);
    let b = parent(model, "b", to, values.split_off(from.properties.len()));
    let a = parent(model, "a", from, values);
    let names = leading(table, table.properties.len());
    let edge = format!("[:{} {}]", name(&table.label), cypher::map(&names, fields("o", &names)));
    format!("{with} MATCH {a} MATCH {b} CREATE (a)-{edge}->(b) DELETE o")
}

/// Writes a row of a join table as an edge, or as a waiting vertex. Unless the row is known to be new, `update`
/// changes the record `n` if there is one.
pub fn write_join_row(model: &Model, table: &Table, width: usize, update: Option<&str>) -> String {
    let (label, orphans, properties) =
        (name(&table.label), table.orphan_label(), cypher::row_map(table, width));
    let create = format!("CREATE (a)-[:{label} {properties}]->(b)");
    let (as_vertex, as_edge) = match update {
        None => (format!("CREATE (:{} {properties})", name(&orphans)), create),
        // MERGE would load every edge of `a` to find this one.
        Some(update) => (
            format!("MERGE {} {update}", cypher::keyed(table, &orphans)),
            format!(
                "{} WITH r, a, b, found AS n {} WITH n, r WHERE n IS NOT NULL {update}",
                find_between(table, "r", "r"),
                only_if("n IS NULL", &create)
            ),
        ),
    };
    let (ends, wait) =
        (find_ends(model, table, "OPTIONAL MATCH"), only_if("a IS NULL OR b IS NULL", &as_vertex));
    format!("{ends} {wait} WITH r, a, b WHERE a IS NOT NULL AND b IS NOT NULL {as_edge}")
}
