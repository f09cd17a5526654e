//! Behind PgBouncer in transaction mode, where clients take turns on one server connection.

use std::process::{Child, Command, Stdio};
use std::thread;

use crate::support::{Database, Server, Session, eventually, free_port, scratch_directory};

struct Pooler {
    process: Child,
    db: Database,
}

impl Pooler {
    fn start(db: &Database) -> Self {
        let port = free_port();
        let directory = scratch_directory();
        std::fs::write(directory.join("users"), format!(r#""postgres" "{}""#, db.server.password))
            .unwrap();
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n",
            db.server.port
        );
        std::fs::write(directory.join("pgbouncer.ini"), settings).unwrap();
        let mut command = Command::new("/usr/sbin/pgbouncer");
        // SAFETY: geteuid takes nothing and cannot fail.
        if unsafe { libc::geteuid() } == 0 {
            command.arg("--user=postgres");
        }
        let process = command
            .arg("pgbouncer.ini")
            .current_dir(directory)
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let pooler = Self { process, db: db.on(&Server { port, ..db.server.clone() }) };
        eventually("PgBouncer to start", || pooler.db.try_connect("postgres", "").is_ok());
        pooler
    }
}

impl Drop for Pooler {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Each way to enter for one transaction, with each way to end it. Returns the rows committed.
fn work_in_branch(client: &mut Session, round: u32) -> u32 {
    let enter = ["SET LOCAL ramal.branch = 'b'", "SELECT ramal_checkout('b', local => true)"];
    client.run("BEGIN");
    client.run(enter[round as usize % 2]);
    client.run("SELECT add_row('branch')");
    assert_eq!(client.value("SELECT ramal_current()"), "b");
    match round % 3 {
        0 => _ = client.run("ROLLBACK"),
        1 => {
            client.fails("22012", "SELECT 1 / 0");
            client.run("COMMIT");
        }
        _ => {
            client.run("COMMIT");
            return 1;
        }
    }
    0
}

fn work_on_main(client: &mut Session) {
    client.run("SELECT add_row('main')");
    assert_eq!(
        client.value("SELECT ramal_current(), count(*) FROM t WHERE side = 'branch'"),
        "main|0"
    );
}

#[test]
fn clients_that_share_a_server_connection_stay_on_their_own_sides() {
    // The function's cached plan serves both sides.
    let db = Database::with(
        "CREATE TABLE t (id serial PRIMARY KEY, side text);
         CREATE FUNCTION add_row(side text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN INSERT INTO t (side) VALUES (side); END $$",
    );
    let pooler = Pooler::start(&db);
    let (mut agent, mut app) = (pooler.db.session(), pooler.db.session());
    assert_eq!(agent.pid, app.pid);
    agent.run("SELECT ramal_begin('b', enter => false)");

    let mut committed = 0;
    for round in 0..12 {
        committed += work_in_branch(&mut agent, round);
        work_on_main(&mut app);
    }
    thread::scope(|scope| {
        scope.spawn(|| (0..150).for_each(|_| work_on_main(&mut app)));
        committed += (0..150).map(|round| work_in_branch(&mut agent, round)).sum::<u32>();
    });
    assert_eq!(app.number("SELECT pg_backend_pid()"), i64::from(agent.pid));

    let sides = "SELECT side, count(*) FROM t GROUP BY side ORDER BY side";
    assert_eq!(db.session().rows(sides), ["main|162"]);
    let in_branch = agent.rows("SELECT after->>'side', count(*) FROM ramal_diff('b') GROUP BY 1");
    assert_eq!(in_branch, [format!("branch|{committed}")]);
    agent.run("SELECT ramal_merge('b')");
    assert_eq!(app.rows(sides), ["branch|54", "main|162"]);
}
