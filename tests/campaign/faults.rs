//! The faults. Each returns once it is over, having made sure that it struck.

use std::thread::sleep;
use std::time::Duration;

use crate::bank::Bank;
use crate::support::{ProxyFault, Rng, Session, SqlError, eventually, signal, soaking, within};

pub struct Fault {
    pub name: &'static str,
    pub kind: Kind,
    /// How often it is drawn, against the others. Slow ones are rare.
    pub weight: usize,
    pub inject: fn(&Bank, &mut Rng),
}

#[derive(PartialEq)]
pub enum Kind {
    /// The mirror goes on by itself, from its checkpoint.
    Passing,
    /// The same, with a backlog that takes a while.
    Heavy,
    /// The mirror copies the tables afresh.
    Recopying,
}

const fn fault(
    name: &'static str,
    kind: Kind,
    weight: usize,
    inject: fn(&Bank, &mut Rng),
) -> Fault {
    Fault { name, kind, weight, inject }
}

pub const FAULTS: &[Fault] = {
    use Kind::{Heavy, Passing, Recopying};
    &[
        fault("kill -9 of Postgres", Passing, 6, kill_postgres),
        fault("restart of Postgres", Passing, 3, |bank, _| bank.cluster.restart()),
        fault("kill -9 of the worker", Passing, 4, |bank, _| {
            bank.crash(|| _ = signal(bank.worker(), libc::SIGKILL))
        }),
        fault("termination of the worker", Passing, 4, terminate_worker),
        fault("kill before ArcadeDB's commit", Passing, 3, |bank, _| {
            kill_at(bank, "mirror_before_commit", || ())
        }),
        fault("kill before the slot's confirm", Passing, 4, |bank, _| {
            kill_at(bank, "mirror_after_apply", || ())
        }),
        fault("kill between check and replay", Passing, 3, |bank, _| {
            kill_merge_at(bank, "merge_after_check")
        }),
        fault("kill after the replay", Passing, 3, |bank, _| {
            kill_merge_at(bank, "merge_after_replay")
        }),
        fault("cancel of a merge", Passing, 8, cancel_merge),
        fault("race with a merge", Passing, 8, race_with_merge),
        fault("crash with a prepared transaction", Passing, 2, crash_while_prepared),
        fault("kill -9 of ArcadeDB", Passing, 2, kill_arcadedb),
        fault("ArcadeDB frozen", Passing, 4, |bank, rng| {
            freeze(bank, Duration::from_millis(rng.u64(50..600)))
        }),
        fault("reply lost", Passing, 10, |bank, _| break_request(bank, ProxyFault::LoseReply)),
        fault("reply cut", Passing, 8, |bank, _| break_request(bank, ProxyFault::CutReply)),
        fault("reply garbled", Passing, 8, |bank, _| break_request(bank, ProxyFault::GarbleReply)),
        fault("connection reset", Passing, 8, |bank, _| break_request(bank, ProxyFault::Reset)),
        fault("request swallowed", Passing, 2, |bank, _| break_request(bank, ProxyFault::Swallow)),
        fault("network silent", Passing, 1, silence_network),
        fault("status 503", Passing, 8, |bank, _| break_request(bank, ProxyFault::Status(503))),
        fault("status 500 that echoes values", Passing, 6, |bank, _| {
            break_request(bank, ProxyFault::Echo(500))
        }),
        fault("request delayed past its retry", Passing, 8, deliver_late),
        fault("update delayed past the next one", Passing, 3, deliver_update_late),
        fault("large transaction, and a fault in its session", Heavy, 1, large_transaction),
        fault("kill in a copy", Recopying, 1, kill_in_copy),
        fault("slot dropped", Recopying, 1, drop_slot),
        fault("graph emptied", Recopying, 1, empty_graph),
        fault("graph restored from an older copy", Recopying, 1, restore_graph),
    ]
};

fn kill_postgres(bank: &Bank, _: &mut Rng) {
    bank.cluster.kill();
    bank.cluster.start();
}

fn terminate_worker(bank: &Bank, _: &mut Rng) {
    assert_eq!(
        bank.session().value(&format!("SELECT pg_terminate_backend({}, 30000)", bank.worker())),
        "t"
    );
}

/// The worker kills itself at a point, which `provoke` has it reach.
fn kill_at(bank: &Bank, point: &str, provoke: impl FnOnce()) {
    bank.crash(|| {
        bank.arm(&format!("{point}=kill"));
        provoke();
    });
    bank.arm("");
    // It may have died again before it heard. A start of our own leaves no doubt.
    bank.cluster.kill();
    bank.excuse_kills();
    bank.cluster.start();
}

/// Repeats a step that may lose against the tellers.
fn until_done<T>(bank: &Bank, mut attempt: impl FnMut(Session) -> Result<T, SqlError>) -> T {
    let mut done = None;
    eventually("an attempt to succeed", || {
        done = attempt(bank.session()).map_err(|error| bank.books.excuse(&Err(error))).ok();
        done.is_some()
    });
    done.unwrap()
}

/// Enters a branch that has a transfer from the first account to the second, and arms the session.
fn prepare_merge(bank: &Bank, session: &mut Session, points: &str) -> Result<String, SqlError> {
    let branch = bank.books.begin(session)?;
    bank.books.transfer(session, &branch, "pay({id}, 1, 2)")?;
    session.try_run(&format!("SET {}", bank.armed(points)))?;
    Ok(branch)
}

fn kill_merge_at(bank: &Bank, point: &str) {
    bank.crash(|| {
        until_done(bank, |mut session| {
            let branch = prepare_merge(bank, &mut session, &format!("{point}=kill"))?;
            let error = bank.books.merge(&mut session, &branch).unwrap_err();
            if error.code == "08006" { Ok(()) } else { Err(error) }
        });
    });
}

/// Runs `meanwhile` with the merger's pid and the branch while a merge waits at `point`.
/// What it returns is dropped after the merge has gone on and ended.
fn during_merge<T>(
    bank: &Bank,
    point: &str,
    mut meanwhile: impl FnMut(i32, &str) -> T,
) -> (T, String) {
    until_done(bank, |mut merger| {
        let mut gate = bank.session();
        gate.run("SELECT pg_advisory_lock(1)");
        let (branch, pid) =
            (prepare_merge(bank, &mut merger, &format!("{point}=lock:1"))?, merger.pid);
        std::thread::scope(|scope| {
            let merge = scope.spawn(|| bank.books.merge(&mut merger, &branch));
            let waits = format!("SELECT {} = ANY (pg_blocking_pids({pid}))", gate.pid);
            eventually("a merge to reach its point", || {
                merge.is_finished() || gate.value(&waits) == "t"
            });
            if merge.is_finished() {
                return Err(merge.join().unwrap().unwrap_err());
            }
            let result = meanwhile(pid, &branch);
            drop(gate);
            bank.books.excuse(&merge.join().unwrap());
            Ok((result, branch.clone()))
        })
    })
}

/// The branch must be open again, so it is merged once more, unless it has gone stale.
fn cancel_merge(bank: &Bank, rng: &mut Rng) {
    let point = if rng.bool() { "merge_after_check" } else { "merge_after_replay" };
    let signal = if rng.bool() { "cancel" } else { "terminate" };
    let mut session = bank.session();
    let ((), branch) = during_merge(bank, point, |pid, _| {
        session.run(&format!("SELECT pg_{signal}_backend({pid})"));
        session.wait_for(
            &format!("SELECT count(*) FROM pg_locks WHERE pid = {pid} AND NOT granted"),
            "0",
        );
    });
    session.wait_for(&format!("SELECT status FROM ramal.branches WHERE name = '{branch}'"), "open");
    bank.books.excuse(&bank.books.merge(&mut session, &branch));
}

/// Between check and replay, others try a write to the same row, a write to the branch and a second merge.
fn race_with_merge(bank: &Bank, _: &mut Rng) {
    during_merge(bank, "merge_after_check", |_, branch| {
        let impatient = |place: &str| {
            let mut session = bank.session();
            session.run(&format!("SET lock_timeout = '30ms'; SET ramal.branch = '{place}'"));
            session
        };
        bank.books.excuse(&bank.books.transfer(&mut impatient("main"), "main", "pay({id}, 1, 3)"));
        bank.books.excuse(&bank.books.transfer(&mut impatient(branch), branch, "pay({id}, 4, 5)"));
        bank.books.excuse(&bank.books.merge(&mut impatient("main"), branch));
    });
}

fn crash_while_prepared(bank: &Bank, rng: &mut Rng) {
    until_done(bank, |mut session| {
        session.try_run("BEGIN")?;
        bank.books.transfer(&mut session, "main", "pay({id}, 6, 7); PREPARE TRANSACTION 'pending'")
    });
    kill_postgres(bank, rng);
    bank.session().run("COMMIT PREPARED 'pending'");
}

fn kill_arcadedb(bank: &Bank, _: &mut Rng) {
    bank.arcadedb.kill();
    bank.arcadedb.start();
    // It reports ready before it has opened the database and loaded Cypher, which takes seconds on busy cores.
    eventually("ArcadeDB to answer", || {
        bank.graph.try_cypher("MATCH (c:canary {id: 0}) RETURN c").is_ok()
    });
}

fn freeze(bank: &Bank, time: Duration) {
    bank.arcadedb.freeze();
    sleep(time);
    bank.arcadedb.thaw();
}

fn break_request(bank: &Bank, fault: ProxyFault) {
    let injected = bank.proxy.injected();
    bank.proxy.once(fault);
    bank.proxy.wait_past(injected);
}

/// Whatever was sent meanwhile is never answered, and its connection never closed.
fn silence_network(bank: &Bank, rng: &mut Rng) {
    let injected = bank.proxy.injected();
    bank.proxy.always(ProxyFault::Swallow);
    bank.proxy.wait_past(injected);
    sleep(Duration::from_millis(rng.u64(..2500)));
    bank.proxy.clear();
}

fn deliver_late(bank: &Bank, rng: &mut Rng) {
    let delay = Duration::from_millis(rng.u64(1..700));
    break_request(bank, ProxyFault::DeliverLate(delay));
    sleep(delay + Duration::from_millis(50));
}

/// A late request with an insert in it also fails on a key. One with updates alone has only the fence against it.
fn deliver_update_late(bank: &Bank, _: &mut Rng) {
    let _closed = bank.counter.write();
    let (canary, injected, mut session) =
        (bank.plant_canary(), bank.proxy.injected(), bank.session());
    let delay = Duration::from_millis(800);
    bank.proxy.once(ProxyFault::DeliverLate(delay));
    session.run(&format!("UPDATE canary SET mark = 'earlier' WHERE id = {canary}"));
    bank.proxy.wait_past(injected);
    session.run(&format!("UPDATE canary SET mark = 'later' WHERE id = {canary}"));
    sleep(delay + Duration::from_millis(200));
    session.run("SELECT ramal_wait()");
    if bank.mark_of(canary).is_none_or(|mark| mark != "later") {
        bank.books.find("an update was applied twice, over a later one".into());
    }
}

/// It goes through an explicit session, which is broken at its commit, or left to expire.
fn large_transaction(bank: &Bank, rng: &mut Rng) {
    let (rows, injected) = (if soaking() { 100_000 } else { 40_000 }, bank.proxy.injected());
    let expires = !soaking() || rng.bool();
    bank.proxy.once_on(
        "/api/v1/commit/",
        if expires { ProxyFault::Delay(Duration::from_secs(1)) } else { ProxyFault::LoseReply },
    );
    let mut session = bank.session();
    session.run(&format!("SELECT open_many({rows})"));
    bank.proxy.wait_past(injected);
    if expires {
        freeze(bank, Duration::from_secs(4));
    }
    for sql in [
        "SELECT ramal_wait('5 minutes')",
        "DELETE FROM account WHERE number < 0",
        "SELECT ramal_wait('5 minutes')",
    ] {
        session.run(sql);
    }
}

/// The reader starts over with a graph that is copied afresh.
fn recopy(bank: &Bank, damage: impl FnOnce()) {
    let mut reader = bank.reader.lock().unwrap();
    damage();
    reader.forget();
    drop(reader);
    bank.session().run("SELECT ramal_wait('5 minutes')");
}

fn halt_and_resync(bank: &Bank, reason: &str, take_over: bool) {
    let mut session = bank.session();
    session.wait_for("SELECT state, reason FROM ramal.mirror_status", &format!("halted|{reason}"));
    session.run(&format!("SELECT ramal_resync(take_over => {take_over})"));
    session.run("SELECT ramal_wait('5 minutes')");
}

fn kill_in_copy(bank: &Bank, _: &mut Rng) {
    kill_at(bank, "mirror_mid_copy", || {
        let mut session = bank.session();
        session.wait_for("SELECT current_setting('ramal.faults') LIKE '%mid_copy%'", "t");
        // The crash may come before the answer.
        let _ = session.try_run("SELECT ramal_resync()");
    });
    bank.session().run("SELECT ramal_wait('5 minutes')");
}

fn drop_slot(bank: &Bank, _: &mut Rng) {
    recopy(bank, || {
        let mut session = bank.session();
        let drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
        eventually("the slot to be dropped", || {
            // Its own wait looks only every 100 ms, by when the next worker can have the slot.
            session.run("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
            within(Duration::from_millis(100), || session.try_run(drop).is_ok())
        });
        halt_and_resync(bank, "slot_lost", true);
    });
}

fn empty_graph(bank: &Bank, _: &mut Rng) {
    recopy(bank, || bank.graph.server(&format!("drop database {}", bank.db.name)));
}

fn restore_graph(bank: &Bank, _: &mut Rng) {
    bank.arcadedb.back_up();
    // The slot must be past the copy, or the mirror would simply stream the difference again.
    let mut session = bank.session();
    let copied = session.value("SELECT pg_current_wal_lsn()");
    bank.plant_canary();
    session.wait_for(
        &format!("SELECT confirmed_flush_lsn > '{copied}' FROM pg_replication_slots"),
        "t",
    );
    recopy(bank, || {
        bank.arcadedb.restore();
        halt_and_resync(bank, "checkpoint_behind", false);
    });
}
