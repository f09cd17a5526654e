//! Each stated limit refuses what is past it. Those of a key and a row are in `halts`, and that of a result's rows
//! is in `query`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::fixture::{Mirror, NOTES, private};
use crate::support::{ProxyFault, eventually};

const LOW_LIMITS: &str = "ramal.faults = 'low_limits'";

#[test]
fn one_database_too_many_is_refused_until_another_is_no_longer_mirrored() {
    let (mut first, _proxy, cluster) = private(&[LOW_LIMITS]);
    let [mut second, mut third] = [(); 2].map(|()| Mirror::on(&cluster, NOTES));
    // The launcher's look into a new database takes a place for a moment.
    let mirror = |m: &mut Mirror| {
        eventually("a place", || m.pg.try_run("SELECT ramal_mirror('note')").is_ok());
        eventually("a worker", || m.pg.try_run("SELECT ramal_wait()").is_ok());
        m.check();
    };
    mirror(&mut second);
    let error = third.pg.fails("54000", "SELECT ramal_mirror('note')");
    assert!(error.message.starts_with("too_many_databases"), "{error:?}");
    first.pg.run("SELECT ramal_unmirror('note')");
    mirror(&mut third);
}

#[test]
fn settings_that_are_too_long_are_refused() {
    let mut m = Mirror::of(NOTES);
    let padded = |slashes| m.graph.endpoint.url.clone() + &"/".repeat(slashes);
    let (fits, too_long) = (padded(1700), padded(2000));
    m.set("ramal.arcadedb_url", &too_long);
    assert!(m.pg.fails("55000", "SELECT ramal_wait()").message.contains("setting_invalid"));
    m.set("ramal.arcadedb_url", &fits);
    m.apply("INSERT INTO note VALUES (2)");
}

#[test]
fn the_longest_label_works_and_a_longer_one_is_refused() {
    let mut m = Mirror::of(NOTES);
    for longest in ["x".repeat(192), "é".repeat(32)] {
        m.pg.fails("22023", &format!("SELECT ramal_mirror('note', label => '{longest}x')"));
        m.apply(&format!("SELECT ramal_mirror('note', label => '{longest}')"));
    }
}

#[test]
fn a_transaction_past_the_limit_halts_with_none_of_it_applied() {
    let (mut m, _proxy, _cluster) = private(&[LOW_LIMITS]);
    m.pg.run("INSERT INTO note SELECT generate_series(2, 20000), 'a', repeat('x', 100)");
    m.halts("transaction_too_large|note|NULL");
    assert_eq!(m.graph.count("(:note)"), 1);
    m.apply("SELECT ramal_resync()");
}

#[test]
fn the_names_of_columns_do_not_count_towards_a_transactions_limit() {
    let (mut m, _proxy, _cluster) = private(&[LOW_LIMITS]);
    m.apply(&format!("ALTER TABLE note RENAME body TO {}", "b".repeat(63)));
    m.apply("INSERT INTO note SELECT generate_series(2, 20000), 'a', 'x'");
}

#[test]
fn the_names_of_many_columns_do_not_take_a_request_past_its_limit() {
    let columns: String = (0..250).map(|index| format!(", c{index:062} int DEFAULT 0")).collect();
    let (mut m, proxy) =
        Mirror::behind_proxy(&format!("CREATE TABLE wide (id int PRIMARY KEY{columns})"));
    let largest = Arc::new(AtomicUsize::new(0));
    let seen = largest.clone();
    proxy.before_reply(move |request| _ = seen.fetch_max(request.len(), SeqCst));
    m.pg.run("INSERT INTO wide SELECT generate_series(1, 7000)");
    m.wait();
    assert_eq!(m.graph.count("(:wide)"), 7000);
    let megabytes = largest.load(SeqCst) >> 20;
    assert!((1..20).contains(&megabytes) && proxy.requests("/rollback/") == 0, "{megabytes} MB");
}

#[test]
fn verify_stops_at_too_many_differences() {
    for damage in ["MATCH (n:note {id: i}) DELETE n", "CREATE (:note {id: -i})"] {
        let mut m = Mirror::of(&format!("{NOTES}; INSERT INTO note SELECT generate_series(2, 11)"));
        m.pg.run(&format!("SET {LOW_LIMITS}"));
        m.graph.cypher(&format!("UNWIND range(1, 10) AS i {damage}"));
        assert_eq!(m.verify().len(), 10);
        m.graph.cypher(&format!("WITH 11 AS i {damage}"));
        let error = m.pg.fails("54000", "SELECT ramal_verify()");
        assert!(error.message.starts_with("too_many_differences"), "{error:?}");
    }
}

#[test]
#[ignore = "part of make soak"]
fn a_result_past_a_gigabyte_is_refused() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    proxy.once_on("RETURN 7", ProxyFault::EndlessReply);
    assert!(
        m.pg.fails("54000", "SELECT ramal_cypher('RETURN 7')").message.starts_with("too_large")
    );
}
