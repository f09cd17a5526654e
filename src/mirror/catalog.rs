//! Reading the [`Catalog`].

use super::control;
use super::model::Catalog;
use crate::pg::{settings, spi, worker};

const QUERY: &str = include_str!("catalog.sql");

/// As of the worker's transaction.
pub fn as_of_snapshot() -> Catalog {
    parse(spi::sql(QUERY))
}

/// In a transaction of its own, for a worker. `None` if the extension has been dropped.
pub fn if_installed() -> Option<Catalog> {
    worker::transaction(|| control::extension().map(|_| latest()))
}

/// All that is committed, and what this transaction has done.
pub fn latest() -> Catalog {
    parse(spi::catalog(QUERY))
}

fn parse(query: spi::Query) -> Catalog {
    let json: String = settings::scoped(|| {
        // The estimates are wild enough to start the compiler, which takes far longer than the query.
        settings::set("jit", "off");
        query.value()
    });
    let catalog: Catalog =
        serde_json::from_str(&json).expect("the catalog in the form that its query gives");
    catalog.absorb_partitions()
}
