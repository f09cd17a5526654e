//! Packing clauses into requests.

use crate::arcadedb::{Body, Language};
use crate::mirror::plan::Clause;

/// ArcadeDB parses each new statement anew, and nests its clauses on the stack.
const MAX_CLAUSES: usize = 24;
const MAX_BYTES: usize = 16 << 20;

/// Groups clauses, in order. There is always a last group, even for no clauses.
pub fn groups(clauses: &[Clause]) -> Vec<&[Clause]> {
    let (mut groups, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (index, clause) in clauses.iter().enumerate() {
        if index > start && (index - start == MAX_CLAUSES || bytes + clause.bytes() > MAX_BYTES) {
            groups.push(&clauses[start..index]);
            (start, bytes) = (index, 0);
        }
        bytes += clause.bytes();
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
        .map(|group| body("WITH 1 AS one", group))
        .collect()
}

pub fn drafts(clauses: &[Clause]) -> Vec<Body> {
    unfenced(&groups(clauses))
}
