//! The one row of `ramal.mirror_control`: what must outlast the worker but does not belong in the graph.

use super::fault::Fault;
use crate::pg::value::Jsonb;
use crate::pg::wal::Lsn;
use crate::pg::{Oid, catalog, spi};

pub struct Control {
    pub halt: Option<Fault>,
    /// Names the checkpoint that this database wrote.
    pub lineage: Option<String>,
    /// The request that writes that checkpoint has had no answer, and may still land.
    pub is_claiming: bool,
    /// Where the WAL stood when the mirror gave its slot up, which then still vouched for the checkpoint.
    pub released_at: Option<Lsn>,
    pub resync: bool,
    pub take_over: bool,
}

/// `None` if it is not installed, and there is nothing to read.
pub fn extension() -> Option<Oid> {
    catalog::extension_named(c"ramal")
}

pub fn read() -> Control {
    let query = spi::catalog(
        "SELECT halt, lineage, claiming, released_at, resync, take_over FROM ramal.mirror_control",
    );
    let control = query.first(|row| Control {
        halt: row.get::<Option<Jsonb>>(0).and_then(|halt| serde_json::from_str(&halt.0).ok()),
        lineage: row.get(1),
        is_claiming: row.get(2),
        released_at: row.get(3),
        resync: row.get(4),
        take_over: row.get(5),
    });
    control.expect("the row of ramal.mirror_control")
}

pub fn halt(fault: &Fault) {
    let halt = Jsonb(serde_json::to_string(fault).expect("a fault as JSON"));
    spi::catalog("UPDATE ramal.mirror_control SET halt = $1, take_over = false").bind(halt).run();
}

pub fn resume() {
    spi::catalog("UPDATE ramal.mirror_control SET halt = NULL WHERE halt IS NOT NULL").run();
}

pub fn request_resync(take_over: bool) {
    spi::catalog("UPDATE ramal.mirror_control SET resync = true, take_over = $1")
        .bind(take_over)
        .run();
}

pub fn begin_claim(lineage: &str) {
    spi::catalog("UPDATE ramal.mirror_control SET lineage = $1, claiming = true")
        .bind(lineage)
        .run();
}

pub fn confirm_claim() {
    spi::catalog("UPDATE ramal.mirror_control SET claiming = false").run();
}

pub fn forget_lineage() {
    spi::catalog("UPDATE ramal.mirror_control SET lineage = NULL, claiming = false").run();
}

pub fn release(at: Lsn) {
    spi::catalog("UPDATE ramal.mirror_control SET released_at = $1").bind(at).run();
}

/// The graph's ledger now says that it starts afresh, or the graph is no longer this database's.
pub fn clear_requests() {
    spi::catalog(
        "UPDATE ramal.mirror_control SET resync = false, take_over = false, released_at = NULL",
    )
    .run();
}

pub fn has_mappings() -> bool {
    spi::catalog("SELECT EXISTS (SELECT FROM ramal.mirror_mappings)").value()
}

pub fn database_name() -> String {
    spi::catalog("SELECT current_database()::text").value()
}
