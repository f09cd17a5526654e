//! Packing clauses into requests.

use crate::arcadedb::{Body, Language};
use crate::mirror::plan::Clause;

/// ArcadeDB parses each new statement anew, and nests its clauses on the stack.
const MAX_CLAUSES: usize = 24;
const MAX_BYTES: usize = 16 << 20;

/// Groups clauses, in order. One in SQL is alone. There is always a last group in Cypher, even of no clauses.
pub fn groups(clauses: &[Clause]) -> Vec<&[Clause]> {
    let (mut groups, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (index, clause) in clauses.iter().enumerate() {
        let is_sql = clause.records().is_some();
        let is_full = index - start == MAX_CLAUSES || bytes + clause.bytes() > MAX_BYTES;
        if index > start && (is_sql || is_full) {
            groups.push(&clauses[start..index]);
            (start, bytes) = (index, 0);
        }
        if is_sql {
            groups.push(&clauses[index..=index]);
            start += 1;
        } else {
            bytes += clause.bytes();
        }
    }
    groups.push(&clauses[start..]);
    groups
}

/// `opening` yields one row, or none to skip all the clauses; the reply has as many.
pub fn body(opening: &str, clauses: &[Clause]) -> Body {
    let mut text = opening.to_owned();
    for (index, clause) in clauses.iter().enumerate() {
        let each =
            if clause.rows.is_some() { format!("UNWIND $p{index} AS r ") } else { String::new() };
        text += &format!(" CALL {{ {each}{} }}", clause.text);
    }
    let rows = clauses
        .iter()
        .enumerate()
        .filter_map(|(index, clause)| Some((index, clause.rows.as_ref()?)));
    let body = Body::new(Language::Cypher, &(text + " RETURN 1 AS passed"));
    rows.fold(body, |body, (index, rows)| body.bind_json(&format!("p{index}"), rows.json()))
}

/// For a session, which is fenced when it commits, or never commits.
pub fn unfenced(groups: &[&[Clause]]) -> Vec<Body> {
    groups
        .iter()
        .filter(|group| !group.is_empty())
        .map(|group| match group[0].records() {
            // A script, or the reply would repeat the records.
            Some(records) => {
                Body::new(Language::SqlScript, &format!("{}; RETURN 1", group[0].text))
                    .bind_json("rows", records.json())
            }
            None => body("WITH 1 AS one", group),
        })
        .collect()
}

pub fn drafts(clauses: &[Clause]) -> Vec<Body> {
    unfenced(&groups(clauses))
}
