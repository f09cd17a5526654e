//! Passing faults: every transaction takes effect once, and the mirror goes on by itself.

use std::time::Duration;

use serde_json::json;

use crate::fixture::{Mirror, NOTES, private};
use crate::support::{ArcadeDb, ArcadeEndpoint, Proxy, ProxyFault, eventually};

#[test]
fn a_transaction_that_is_delivered_again_is_skipped() {
    let (mut m, _proxy, cluster) = private(&[]);
    let slot =
        cluster.data_directory().join("pg_replslot").join(m.status("slot_name")).join("state");
    let before = std::fs::read(&slot).unwrap();
    m.apply("INSERT INTO note VALUES (2)");
    m.apply("DELETE FROM note WHERE id = 2");
    for (faults, expected) in [("", "0|2"), ("no_replay_gate", "2|0")] {
        cluster.stop();
        std::fs::write(&slot, &before).unwrap();
        cluster.configure(&[&format!("ramal.faults = '{faults}'")]);
        cluster.start();
        let mut m = m.reconnected(&cluster);
        m.check();
        assert_eq!(m.status("transactions_applied, transactions_skipped"), expected);
    }
}

#[test]
fn whatever_happens_to_a_request_it_takes_effect_once() {
    use ProxyFault::*;
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    let late = Duration::from_millis(300);
    let faults = [
        LoseReply,
        Reset,
        CutReply,
        GarbleReply,
        Status(503),
        Status(500),
        Echo(500),
        DeliverLate(late),
    ];
    for (fault, in_session) in faults.iter().flat_map(|fault| [(fault, false), (fault, true)]) {
        // Applied twice, it would move the second row too.
        let shift = "UPDATE note SET id = id + 100 WHERE id = 1; INSERT INTO note VALUES (1, 'a', random())";
        // So many kinds of change need several requests.
        let extra = if in_session {
            "INSERT INTO note SELECT generate_series(1000, 5000); DELETE FROM note WHERE id >= 1000"
        } else {
            ""
        };
        let injected = proxy.injected();
        proxy.once_on(if in_session { "/commit/" } else { "collect(" }, fault.clone());
        m.apply(&format!("{shift}; {extra}"));
        assert_eq!(proxy.injected(), injected + 1, "{fault:?}");
        m.apply("DELETE FROM note WHERE id = 101");
    }
    std::thread::sleep(late);
    m.check();
}

#[test]
fn a_request_that_arrives_after_its_retry_is_fenced_out() {
    let brings_the_row_back = |faults: &str, seconds: u64| {
        let (mut m, proxy) = Mirror::behind_proxy(NOTES);
        m.set("ramal.faults", faults);
        m.wait();
        proxy.once_on("CREATE (n:`note`", ProxyFault::DeliverLate(Duration::from_secs(seconds)));
        for change in ["INSERT INTO note VALUES (2)", "DELETE FROM note WHERE id = 2"] {
            m.pg.run(change);
            m.wait();
        }
        crate::support::within(Duration::from_secs(seconds + 1), || m.notes() != json!([1]))
    };
    // On a busy machine it takes a longer delay to arrive after the delete.
    let late = [2, 6, 20].into_iter().find(|&seconds| brings_the_row_back("no_fence", seconds));
    assert!(!brings_the_row_back("", late.expect("without the fence, the row comes back")));
}

#[test]
fn a_request_that_vanishes_is_given_up_without_waiting_for_the_timeout() {
    let (mut m, proxy, cluster) = private(&[]);
    let logged = || ["request_lost", "sink_timeout"].map(|why| cluster.log().matches(why).count());
    // In an outage the probes vanish too, until the network is back.
    for (id, is_outage) in [(2, false), (3, true)] {
        let ([lost, timeouts], injected) = (logged(), proxy.injected());
        match is_outage {
            false => proxy.once_on("CREATE (n:`note`", ProxyFault::Swallow),
            true => proxy.always(ProxyFault::Swallow),
        }
        m.pg.run(&format!("INSERT INTO note VALUES ({id})"));
        proxy.wait_past(injected + if is_outage { 2 } else { 0 });
        proxy.clear();
        m.check();
        assert!(logged()[0] > lost && logged()[1] == timeouts, "{}", cluster.log());
    }
}

#[test]
fn a_slow_request_is_not_sent_again_while_arcadedb_writes() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    m.graph.sql("CREATE VERTEX TYPE other");
    // Past the timeout too.
    proxy.always_on("CREATE (n:`note`", ProxyFault::Delay(Duration::from_secs(17)));
    let waiter =
        m.db.session().spawn("BEGIN; INSERT INTO note VALUES (2); COMMIT; SELECT ramal_wait()");
    // These stand for the request's own writes, which are not committed yet either.
    eventually("the slow request", || {
        m.graph.try_cypher("CREATE (n:other {zero: 0}) RETURN 1 / n.zero").unwrap_err();
        waiter.is_finished()
    });
    waiter.succeeds();
    assert_eq!((m.notes(), proxy.injected()), (json!([1, 2]), 1));
    m.check();
}

#[test]
fn a_slow_request_that_looks_lost_gets_more_time_at_each_try() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    proxy.always_on("CREATE (n:`note`", ProxyFault::Delay(Duration::from_secs(5)));
    m.apply("INSERT INTO note VALUES (2)");
    assert!(proxy.injected() <= 3, "sent {} times", proxy.injected());
}

#[test]
fn losses_that_are_over_do_not_delay_noticing_the_next() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    // Three in a row take the wait for a fourth to 15 seconds.
    proxy.always_on("CREATE (n:`note`", ProxyFault::Swallow);
    m.pg.run("INSERT INTO note VALUES (2)");
    proxy.wait_past(2);
    proxy.clear();
    m.check();
    proxy.once_on("CREATE (n:`note`", ProxyFault::Swallow);
    m.pg.run("INSERT INTO note VALUES (3)");
    m.pg.run("SELECT ramal_wait('12 s')");
    assert_eq!((m.notes(), proxy.injected()), (json!([1, 2, 3]), 4));
}

#[test]
fn an_attempt_that_was_given_up_sends_nothing_more() {
    let (mut m, proxy) = (Mirror::unmapped(NOTES), Proxy::to(&ArcadeEndpoint::shared()));
    let delay = Duration::from_secs(6);
    m.set("ramal.arcadedb_url", &proxy.url);
    // Its late answer lists the tokens of the next attempt, which it would replace.
    proxy.once_on("GET /api/v1/server/api-tokens", ProxyFault::Delay(delay));
    m.pg.run("SELECT ramal_mirror('note')");
    proxy.wait_past(0);
    std::thread::sleep(delay + Duration::from_secs(1));
    m.pg.run("SELECT ramal_cypher('RETURN 1')");
}

#[test]
fn a_wrong_password_on_a_slow_server_does_not_lock_the_account() {
    let (arcadedb, mut m) = (ArcadeDb::new(), Mirror::unmapped(NOTES));
    let proxy = Proxy::to(&arcadedb);
    m.graph = crate::support::Graph::at(&arcadedb, &m.db.name);
    m.graph.create();
    m.set("ramal.arcadedb_url", &proxy.url);
    m.set("ramal.arcadedb_password", "not the password");
    proxy.once_on("mode=basic", ProxyFault::Delay(Duration::from_secs(4)));
    m.pg.run("SELECT ramal_mirror('note')");
    m.halts("sink_denied|NULL|NULL");
    m.set("ramal.arcadedb_password", &arcadedb.password);
    m.apply("SELECT ramal_resume()");
}

#[test]
fn another_clients_wrong_passwords_do_not_halt_the_mirror() {
    let arcadedb = ArcadeDb::new();
    let mut m = Mirror::aimed_at(&arcadedb, NOTES);
    m.apply("SELECT ramal_mirror('note')");
    let mut forgetful = m.graph.clone();
    forgetful.endpoint.password = "not the password".into();
    // A right password in between starts ArcadeDB's count over.
    eventually("the account to be locked", || {
        forgetful.try_cypher("RETURN 1").unwrap_err().contains("Too many")
    });
    m.pg.run("INSERT INTO note VALUES (2)");
    m.wait_for_status("state, reason", "retrying|sink_locked");
    // Quicker than the 30 seconds.
    arcadedb.kill();
    arcadedb.start();
    m.check();
}

/// There ArcadeDB gives a locked account and a wrong password the same answer.
#[test]
fn in_production_mode_a_lockout_passes_and_a_wrong_password_halts() {
    let arcadedb = ArcadeDb::with_options(&["-Darcadedb.server.mode=production"]);
    let [mut locked, mut removed] = [(); 2].map(|()| Mirror::aimed_at(&arcadedb, NOTES));
    locked.apply("SELECT ramal_mirror('note')");

    let user = json!({"name": "other", "password": "its password", "databases": {"*": ["admin"]}});
    removed.graph.create();
    removed.graph.server(&format!("create user {user}"));
    removed.set("ramal.arcadedb_user", "other");
    removed.set("ramal.arcadedb_password", "never its password");
    removed.pg.run("SELECT ramal_mirror('note')");
    removed.halts("sink_denied|NULL|NULL");
    removed.set("ramal.arcadedb_password", "its password");
    removed.apply("SELECT ramal_resume()");
    removed.graph.server("drop user other");

    let mut forgetful = locked.graph.clone();
    forgetful.endpoint.password = "not the password".into();
    eventually("the account to be locked", || {
        (0..5).for_each(|_| _ = forgetful.try_cypher("RETURN 1"));
        locked.graph.try_cypher("RETURN 1").is_err()
    });
    for m in [&mut locked, &mut removed] {
        m.pg.run("INSERT INTO note VALUES (2)");
        m.wait_for_status("state, reason", "retrying|sink_locked");
    }
    // An attempt that is asked for meanwhile settles nothing.
    locked.apply("SELECT ramal_resync()");
    removed.halts("sink_denied|NULL|NULL");
}

#[test]
fn an_emptied_or_dropped_graph_is_copied_again() {
    let mut m = Mirror::of(NOTES);
    m.graph.cypher("MATCH (n) DETACH DELETE n");
    m.check();
    m.graph.sql("DELETE FROM RamalCheckpoint; INSERT INTO note SET id = 9");
    m.apply("INSERT INTO note VALUES (2)");
    m.graph.server(&format!("drop database {}", m.graph.name));
    m.apply("INSERT INTO note VALUES (3)");
    assert_eq!(m.pg.number("SELECT count(*) FROM ramal_cypher('MATCH (n:note) RETURN n')"), 3);
}

#[test]
fn a_claim_of_the_graph_that_lands_after_its_retry_began_is_still_its_own() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    let (claim, injected) = ("INSERT INTO RamalCheckpoint", proxy.injected());
    proxy.once_on(claim, ProxyFault::DeliverLate(Duration::from_secs(2)));
    proxy.always_on(claim, ProxyFault::Delay(Duration::from_secs(4)));
    m.graph.sql("DELETE FROM RamalCheckpoint");
    m.apply("INSERT INTO note VALUES (2)");
    assert!(proxy.injected() > injected);
}

#[test]
fn a_claim_of_the_graph_that_lands_after_a_crash_is_still_its_own() {
    let (mut m, proxy, cluster) = private(&[]);
    let claim = "INSERT INTO RamalCheckpoint";
    proxy.always_on(claim, ProxyFault::Keep);
    m.graph.sql("DELETE FROM RamalCheckpoint");
    m.pg.run("INSERT INTO note VALUES (2)");
    proxy.wait_past(0);
    cluster.kill();
    let injected = proxy.injected();
    cluster.start();
    // The next worker has found no checkpoint either, and has claimed the graph again.
    proxy.wait_past(injected);
    assert_eq!(proxy.deliver_first_kept(), 200);
    proxy.clear();
    m.reconnected(&cluster).apply("INSERT INTO note VALUES (3)");
}

#[test]
fn a_take_over_that_arrives_after_its_retry_changes_nothing() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    m.graph.sql(
        "UPDATE RamalCheckpoint SET stamp = 1, lineage = 'another source'; CREATE VERTEX RamalCheckpoint",
    );
    m.halts("foreign_checkpoint|NULL|NULL");
    proxy.once_on("INSERT INTO RamalCheckpoint", ProxyFault::Keep);
    m.apply("SELECT ramal_resync(take_over => true)");
    m.apply("CREATE TABLE more (id int PRIMARY KEY); INSERT INTO more VALUES (1); SELECT ramal_mirror('more')");
    let status = proxy.deliver_first_kept();
    m.apply("INSERT INTO more VALUES (2)");
    assert_eq!(status, 409);
}

#[test]
fn writes_go_on_while_arcadedb_is_down_and_the_graph_catches_up() {
    let arcadedb = ArcadeDb::new();
    let mut m = Mirror::aimed_at(&arcadedb, NOTES).mapped();
    let settings = &m.graph.sql("SELECT settings FROM schema:database")[0]["settings"];
    assert!(
        settings
            .as_array()
            .unwrap()
            .iter()
            .any(|item| item["key"] == "arcadedb.txWalFlush" && item["value"] == 1)
    );

    arcadedb.kill();
    m.pg.run("INSERT INTO note VALUES (2)");
    m.wait_for_status(
        "state, reason, lag > '0', lag_bytes > 0, retained_wal > 0",
        "retrying|sink_unreachable|t|t|t",
    );
    assert!(m.pg.fails("RM006", "SELECT ramal_wait('50 ms')").hint.contains("ramal.arcadedb_url"));
    arcadedb.start();
    eventually("the graph to catch up", || {
        m.graph.try_cypher("MATCH (n:note) RETURN n").is_ok_and(|notes| notes.len() == 2)
    });
    m.wait_for_status("state, reason, lag, lag_bytes", "streaming|NULL|00:00:00|0");

    // ArcadeDB locks an account out after a few wrong passwords, so this stays off the shared one.
    m.set("ramal.arcadedb_password", "not the password");
    m.halts("sink_denied|NULL|NULL");
    m.set("ramal.arcadedb_password", &arcadedb.password);
    m.apply("INSERT INTO note VALUES (3); SELECT ramal_resume()");
}

#[test]
fn a_crash_during_a_copy_is_harmless() {
    let (mut first, _proxy, cluster) = private(&["ramal.faults = 'mirror_mid_copy=sleep:10000'"]);
    first.pg.run(
        "CREATE TABLE big (id int PRIMARY KEY, note_id int REFERENCES note);
         INSERT INTO big SELECT generate_series(1, 17000), 1; SELECT ramal_mirror('big')",
    );
    eventually("a part of the copy", || first.graph.count("(:big)") > 0);
    cluster.kill();
    assert!(first.graph.checkpoint()["complete"] == false);
    cluster.configure(&["ramal.faults = ''"]);
    cluster.start();
    first.reconnected(&cluster).apply("DELETE FROM big WHERE id BETWEEN 50 AND 16900");
}

#[test]
fn verify_finds_damage_and_resync_mends_it() {
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY, price numeric, at timestamp);
         CREATE TABLE c (id int PRIMARY KEY, p_id int REFERENCES p);
         CREATE TABLE j (a int REFERENCES p, b int REFERENCES p, n int, PRIMARY KEY (a, b));
         INSERT INTO p SELECT generate_series(1, 5), 0.10000000000000000001, '2020-01-01';
         INSERT INTO c SELECT generate_series(1, 5), 1; INSERT INTO j VALUES (1, 2, 0), (2, 3, 0)",
    );
    assert_eq!(m.verify(), [""; 0]);
    for damage in [
        "MATCH (n:p {id: 5}) DELETE n CREATE (:p {id: 6})",
        "MATCH (n:p {id: 2}) SET n.price = '0.1', n.at = '2020-01-01T00:00:00.000001'",
        "MATCH (n:p {id: 3}) SET n.own = 1 REMOVE n.at",
        "MATCH (:c {id: 1})-[e]->() DELETE e",
        "MATCH (n:c {id: 2})-[e]->(), (p:p {id: 2}) DELETE e CREATE (n)-[:P]->(p)",
        "MATCH (n:c {id: 3})-->(p) CREATE (n)-[:P]->(p)",
        "MATCH (a)-[e:J {a: 1}]->(b) SET e.n = 1 CREATE (b)-[:J {a: 2, b: 1}]->(a)",
        "MATCH ()-[e:J {a: 2, b: 3}]->() DELETE e",
    ] {
        m.graph.cypher(damage);
    }
    let expected = [
        r#"c|{"id": 1}|missing edge: P"#,
        r#"c|{"id": 2}|wrong edge: P"#,
        r#"c|{"id": 3}|wrong edge: P"#,
        r#"j|{"a": 1, "b": 2}|different: n"#,
        r#"j|{"a": 2, "b": 1}|extra"#,
        r#"j|{"a": 2, "b": 3}|missing"#,
        r#"p|{"id": 2}|different: price, at"#,
        r#"p|{"id": 3}|different: at, own"#,
        r#"p|{"id": 5}|missing"#,
        r#"p|{"id": 6}|extra"#,
    ];
    assert_eq!(m.verify(), expected);
    assert_eq!(m.pg.number("SELECT count(*) FROM ramal_verify('c')"), 3);
    m.pg.run("BEGIN; INSERT INTO p VALUES (77)");
    assert_eq!(m.verify(), expected, "the caller's own writes are not in the graph yet");
    m.pg.run("ROLLBACK");
    m.apply("SELECT ramal_resync('p')");
    assert_eq!(m.verify(), [""; 0]);
}

#[test]
fn verify_does_not_judge_a_key_that_comes_and_goes() {
    let (mut m, proxy) = Mirror::behind_proxy(
        "CREATE TABLE t (id int, price numeric DEFAULT 1500, at timestamp DEFAULT '2020-01-10',
             short float4 DEFAULT 0.1, long float8 DEFAULT 1e22, PRIMARY KEY (id, price, at, short, long));
         INSERT INTO t VALUES (1), (2)",
    );
    m.graph.cypher("CREATE (:t {id: 3, price: 1, at: '2020-01-10T00:00:00', short: 1, long: 1})");
    // The graph has it when it is listed and when it is read, and the snapshot in between has not.
    let flipper = std::sync::Mutex::new(m.db.session());
    proxy.before_reply(move |request| {
        let flips = [
            ("ORDER BY @rid", "DELETE FROM t WHERE id = 2"),
            ("AS found", "INSERT INTO t VALUES (2)"),
        ];
        for (_, flip) in flips.iter().filter(|(after, _)| request.contains(after)) {
            _ = [flip, "SELECT ramal_wait()"].map(|sql| flipper.lock().unwrap().run(sql));
        }
    });
    assert_eq!(m.pg.rows("SELECT key->'id', problem FROM ramal_verify()"), ["3|extra"]);
}

#[test]
fn a_copy_goes_on_from_whichever_of_its_two_connections_fails() {
    use ProxyFault::*;
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    // The first row of each request is what tells it from the others.
    let faults =
        [(1, Reset), (8001, Reset), (8001, Delay(Duration::from_secs(1))), (16001, Conflict)];
    for (number, (first_row, fault)) in faults.into_iter().enumerate() {
        let injected = proxy.injected();
        proxy.once_on(&format!(r#"[{{"id":{first_row}}}"#), fault);
        m.apply(&format!(
            "CREATE TABLE t{number} (id int PRIMARY KEY); INSERT INTO t{number} SELECT generate_series(1, 25000);
             SELECT ramal_mirror('t{number}')"
        ));
        assert_eq!(proxy.injected(), injected + 1);
        m.apply(&format!("DROP TABLE t{number}"));
    }
}

#[test]
fn a_copy_survives_a_fault_at_a_commit_while_its_other_connection_writes() {
    use ProxyFault::*;
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    let faults = [LoseReply, Conflict, DeliverLate(Duration::from_millis(300))];
    for (number, fault) in faults.into_iter().enumerate() {
        let injected = proxy.injected();
        proxy.once_on(r#"[{"id":8001}"#, Delay(Duration::from_secs(1)));
        // Some records span pages.
        m.pg.run(&format!(
            "CREATE TABLE t{number} (id int PRIMARY KEY, body text);
             INSERT INTO t{number} SELECT i, CASE WHEN i % 2500 = 0 THEN repeat('x', 90000) END FROM generate_series(1, 25000) i;
             SELECT ramal_mirror('t{number}')"
        ));
        proxy.wait_past(injected);
        proxy.once_on("/commit/", fault);
        m.check();
        assert_eq!(proxy.injected(), injected + 2);
        m.apply(&format!("DROP TABLE t{number}"));
    }
}

#[test]
fn a_copy_whose_checkpoint_has_been_moved_commits_nothing_more() {
    let (mut m, proxy) = Mirror::behind_proxy(NOTES);
    let graph = m.graph.clone();
    proxy.before_reply(move |request| {
        if request.contains(r#"[{"id":1}"#) {
            graph.cypher("MATCH (c:RamalCheckpoint) SET c.stamp = 1, c.lineage = 'another source'");
        }
    });
    m.pg.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 40000); SELECT ramal_mirror('t')");
    m.halts("foreign_checkpoint|NULL|NULL");
    assert_eq!(m.graph.count("(:t)"), 0);
}
