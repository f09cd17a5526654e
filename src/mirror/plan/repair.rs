//! The statements that bring a type in line with its table, and the queries that compare the two.

use super::cypher::{BY_RID, cells, fields, keyed, leading, node, row_map, steps};
use super::{Clause, Planner, Rows, edges};
use crate::arcadedb::{Body, Language, Rid, cypher_name as name};
use crate::mirror::model::Link;

impl Clause {
    /// Removes these vertices' outgoing edges of one type.
    pub fn detach(label: &str, children: &[Rid]) -> Self {
        Self::each(Rows::of_rids(children), format!("{BY_RID} {}", edges::detach(label)))
    }
}

impl Planner<'_> {
    /// Overwrites whole rows, and leaves a vertex's edges as they are.
    pub fn replace(&self, index: usize, rows: Rows) -> Clause {
        let table = &self.model.tables[index];
        let update = format!("SET n = {}", row_map(table, rows.width()));
        let text = match table.ends {
            Some(_) => edges::write_join_row(self.model, table, rows.width(), Some(&update)),
            None => format!("MERGE {} {update}", keyed(table, &table.label)),
        };
        Clause::each(rows, text)
    }

    /// Puts these links of these children right.
    pub fn relink(&self, links: &[&Link], children: &[Rid]) -> Clause {
        let mends = steps(links.iter().map(|link| edges::mend(self.model, link)).collect());
        Clause::each(Rows::of_rids(children), format!("{BY_RID} {mends}"))
    }

    /// Queries that return `found` for each of the rows that the graph has: the row's position, the record's
    /// id and, `in_full`, the names of properties that do not belong and the values of those that do.
    pub fn locate(&self, index: usize, rows: &Rows, in_full: bool) -> Vec<Body> {
        let table = &self.model.tables[index];
        let names = leading(table, table.properties.len());
        let markers = self
            .model
            .links
            .iter()
            .filter(|link| link.child == index)
            .flat_map(|link| &link.markers);
        let known: Vec<&String> = names.iter().chain(markers).collect();
        let mut finders = vec![format!("MATCH {}", keyed(table, &table.label))];
        if table.ends.is_some() {
            let waiting = node("n", &table.orphan_label(), &leading(table, table.key), cells(0..));
            let ends = edges::find_ends(self.model, table, "OPTIONAL MATCH");
            finders = vec![
                format!("{} WITH i, e AS n", edges::find_edge(self.model, table, "i", "$rows[i]")),
                format!("MATCH {waiting} {ends} WITH i, n, a, b WHERE a IS NULL OR b IS NULL"),
            ];
        }
        let content = match in_full {
            true => format!(
                "[key IN keys(n) WHERE NOT key IN $known], [{}]",
                fields("n", &names).join(", ")
            ),
            false => "[], []".into(),
        };
        let query = |finder| {
            let each = "UNWIND range(0, size($rows) - 1) AS i WITH i, $rows[i] AS r";
            let text = format!("{each} {finder} RETURN [i, elementId(n), {content}] AS found");
            Body::new(Language::Cypher, &text).bind("known", &known).bind_json("rows", rows.json())
        };
        finders.into_iter().map(query).collect()
    }

    /// Queries that return `rid` for each of these children: one whose edge is wrong, and one whose edge is missing.
    pub fn audit(&self, link: &Link, children: &[Rid]) -> [Body; 2] {
        let wrong =
            format!("WITH n WHERE NOT {} IN [[], [true]]", edges::verdicts(self.model, link));
        let (find_parent, _) = edges::find_parent(self.model, link, "MATCH");
        let missing = format!("WITH n WHERE NOT (n)-[:{}]->() {find_parent}", name(&link.label));
        [wrong, missing].map(|test| {
            let text = format!("UNWIND $rows AS r {BY_RID} {test} RETURN elementId(n) AS rid");
            Body::new(Language::Cypher, &text).bind_json("rows", Rows::of_rids(children).json())
        })
    }
}
