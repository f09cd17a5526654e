//! Unchanged pgbench in branches, while main is written and maintained.

use std::thread;

use crate::support::{Cluster, Database, Session, eventually, output, soaking};

/// Runs eight clients in a branch or on main, and returns the number of their transactions.
fn pgbench(db: &Database, branch: &str, protocol: &str, length: &str) -> i64 {
    let mut command = db.command("pgbench");
    command.env("PGOPTIONS", format!("-c ramal.branch={branch}"));
    let printed = output(command.args(["-n", "-c", "8", "-M", protocol, length]));
    assert!(printed.contains("number of failed transactions: 0 "), "{printed}");
    let (_, count) = printed.split_once("actually processed: ").unwrap();
    count.split(['/', '\n']).next().unwrap().parse().unwrap()
}

fn initialized(cluster: &Cluster) -> Database {
    let db = cluster.database();
    db.tool("pgbench", &["--initialize", "--foreign-keys", "--scale=2", "--quiet"]);
    db
}

/// The number of transfers, and whether each table's balances add up to them.
fn audit(session: &mut Session) -> String {
    session.value(
        "SELECT count(*), sum(delta) = ALL (SELECT sum(abalance) FROM pgbench_accounts UNION ALL
         SELECT sum(tbalance) FROM pgbench_tellers UNION ALL SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history",
    )
}

/// The same for a branch over a main that moves, and row by row: what each balance gained in the
/// branch is what the branch's own history says.
fn audit_branch(session: &mut Session, branch: &str) -> String {
    session.value(&format!(
        "WITH diff AS (SELECT * FROM ramal_diff('{branch}')),
         history AS (SELECT after FROM diff WHERE relation = 'pgbench_history'::regclass),
         moves AS (
             SELECT t, after->>(t || 'id') AS id, (after->>'delta')::int AS amount FROM history, unnest('{{a,t,b}}'::text[]) t
             UNION ALL
             SELECT t, after->>(t || 'id'), (before->>(t || 'balance'))::int - (after->>(t || 'balance'))::int
             FROM diff, substr(relation::text, 9, 1) t WHERE t <> 'h')
         SELECT count(*), NOT EXISTS (SELECT FROM moves GROUP BY t, id HAVING sum(amount) <> 0) FROM history"
    ))
}

fn amcheck(db: &Database) {
    db.tool(
        "pg_amcheck",
        &[
            "--install-missing",
            "--heapallindexed",
            "--parent-check",
            "--schema=public",
            "--schema=ramal*",
        ],
    );
}

#[test]
fn two_branches_keep_exact_sums_while_main_is_written_vacuumed_and_indexed() {
    let cluster = Cluster::new(&[]);
    let db = initialized(&cluster);
    let mut main = db.session();
    main.run("SELECT ramal_begin('a', enter => false), ramal_begin('b', enter => false)");
    let length = if soaking() { "--time=120" } else { "--time=10" };

    let counts = thread::scope(|scope| {
        let loads = [("main", "prepared"), ("a", "simple"), ("b", "prepared")]
            .map(|(branch, protocol)| scope.spawn(|| pgbench(&db, branch, protocol, length)));
        for round in 0.. {
            main.run(&format!(
                "CREATE INDEX CONCURRENTLY balance_{round} ON pgbench_accounts (abalance)"
            ));
            main.run("VACUUM");
            main.run("REINDEX TABLE CONCURRENTLY pgbench_tellers");
            if loads.iter().all(|load| load.is_finished()) {
                break;
            }
            if round > 0 {
                main.run(&format!("DROP INDEX CONCURRENTLY balance_{}", round - 1));
            }
        }
        loads.map(|load| load.join().unwrap())
    });

    assert!(counts.iter().all(|&count| count > 8), "{counts:?}");
    assert_eq!(audit(&mut main), format!("{}|t", counts[0]));
    for (branch, count) in [("a", counts[1]), ("b", counts[2])] {
        assert_eq!(audit_branch(&mut main, branch), format!("{count}|t"));
        let mut session = db.try_connect("postgres", &format!("-c ramal.branch={branch}")).unwrap();
        assert_eq!(session.number("SELECT count(*) FROM pgbench_history"), counts[0] + count);
        let [by_index, by_table] = ["seqscan", "indexscan = off; SET LOCAL enable_bitmapscan"].map(|off| {
            session.value(&format!("SET LOCAL enable_{off} = off; SELECT count(*), sum(aid) FROM pgbench_accounts WHERE abalance > 0"))
        });
        assert_eq!(by_index, by_table);
    }
    amcheck(&db);
    assert_eq!(cluster.crashes(), [""; 0]);
}

#[test]
fn a_branch_that_crashed_under_load_has_whole_transactions_and_merges() {
    let cluster = Cluster::new(&[]);
    let db = initialized(&cluster);
    let mut main = db.session();
    main.run("SELECT ramal_begin('a', enter => false)");
    let mut load = db.command("pgbench");
    load.env("PGOPTIONS", "-c ramal.branch=a").args(["-n", "-c", "8", "-T", "600"]);
    let load = thread::spawn(move || load.output().unwrap());
    eventually("some transfers", || main.number("SELECT writes FROM ramal.branches") > 2000);
    cluster.kill();
    load.join().unwrap();
    cluster.start();

    pgbench(&db, "a", "prepared", "--transactions=20");
    let mut session = db.session();
    assert_eq!(audit(&mut session), "0|NULL");
    session.run("SELECT ramal_checkout('a')");
    let in_branch = audit(&mut session);
    assert!(in_branch.ends_with("|t"), "{in_branch}");
    session.run("SELECT ramal_merge('a')");
    assert_eq!(audit(&mut session), in_branch);
    amcheck(&db);
}
