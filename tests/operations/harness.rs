//! The harness does to the servers what the other tests rely on.

use std::collections::HashSet;

use crate::support::{ArcadeDb, Cluster, Database, free_port};

#[test]
fn a_statement_is_seen_to_block_only_when_it_does() {
    let db = Database::with("CREATE TABLE t AS SELECT 1 AS n");
    let mut holder = db.session();
    holder.run("BEGIN; UPDATE t SET n = 2");
    assert!(!db.session().spawn("SELECT * FROM t").blocks());
    let waiter = db.session().spawn_blocked("UPDATE t SET n = n * 10 RETURNING n");
    holder.run("COMMIT");
    assert_eq!(waiter.succeeds().1.lines(), ["20"]);
}

#[test]
fn a_killed_cluster_recovers_and_its_standby_takes_over() {
    let primary = Cluster::new(&[]);
    let db = primary.database();
    let standby = primary.standby();
    db.session().run("CREATE TABLE t AS SELECT 1 AS n");
    standby.catch_up_with(&primary);
    primary.kill();
    primary.start();
    assert!(primary.log().contains("automatic recovery in progress"));
    standby.promote();
    assert_eq!(db.on(&standby).session().run("UPDATE t SET n = 2"), 1);
}

#[test]
fn a_killed_arcadedb_returns_at_its_address() {
    let arcadedb = ArcadeDb::new();
    let listens = || std::net::TcpStream::connect(("127.0.0.1", arcadedb.port)).is_ok();
    arcadedb.kill();
    assert!(crate::support::within(std::time::Duration::from_secs(5), || !listens()));
    arcadedb.start();
    assert!(listens());
}

#[test]
fn servers_that_start_at_once_get_different_ports() {
    let draw = || std::thread::spawn(|| [(); 100].map(|()| free_port()));
    let ports: HashSet<u16> =
        [(); 4].map(|()| draw()).into_iter().flat_map(|drawn| drawn.join().unwrap()).collect();
    assert_eq!(ports.len(), 400);
}
