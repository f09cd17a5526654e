//! A direct reader of the graph, who must never see part of a transaction.

use serde_json::Value;

use crate::support::Graph;

const TOTAL: i64 = 100_000;

#[derive(Default)]
pub struct Reader {
    furthest: u64,
    /// How often it saw the total at rest, between two commits.
    pub totals: usize,
}

impl Reader {
    /// For when the graph has been replaced on purpose.
    pub fn forget(&mut self) {
        self.furthest = 0;
    }

    /// What is wrong, if anything. A server that does not answer is not.
    pub fn look(&mut self, graph: &Graph) -> Option<String> {
        let before = checkpoint(graph)?;
        let position = lsn(&before["lsn"]);
        let furthest = std::mem::replace(&mut self.furthest, position);
        if position < furthest {
            return Some(format!("the checkpoint went back from {furthest:X} to {position:X}"));
        }
        if before["complete"] != true {
            return None;
        }
        let total = total_at(graph, &before)?;
        self.totals += 1;
        if total == TOTAL {
            return None;
        }
        // ArcadeDB has no snapshots: a commit may have published these pages and not yet the checkpoint's.
        // It keeps their locks until it has published all.
        graph.try_text("sql", "LOCK TYPE account").ok()?;
        (total_at(graph, &before)? == total)
            .then(|| format!("the graph's total is {total} at {position:X}"))
    }
}

fn only_row(graph: &Graph, query: &str) -> Option<Value> {
    graph.try_cypher(query).ok()?.pop()
}

fn checkpoint(graph: &Graph) -> Option<Value> {
    only_row(
        graph,
        "MATCH (c:RamalCheckpoint) RETURN c.lsn AS lsn, c.stamp AS stamp, c.complete AS complete",
    )
}

/// The sum of the balances, unless the checkpoint has moved by the end of the scan.
fn total_at(graph: &Graph, before: &Value) -> Option<i64> {
    let total = only_row(graph, "MATCH (a:account) RETURN sum(a.balance) AS total")?;
    (checkpoint(graph)? == *before).then(|| total["total"].as_i64().unwrap_or(0))
}

fn lsn(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not an LSN"))
}
