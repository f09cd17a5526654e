//! Reaching ArcadeDB: settings, secrets, https, and first steps that fail kindly.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::json;

use crate::fixture::{Mirror, NOTES, private};
use crate::support::{ArcadeEndpoint, Cluster, Graph, Proxy, output, scratch_directory};

#[track_caller]
fn is_misconfigured(m: &mut Mirror, reason: &str, setting: &str) {
    let error = m.pg.fails("55000", "SELECT ramal_wait()");
    assert!(error.message.contains(reason) && error.hint.contains(setting), "{error:?}");
    assert_eq!(m.status("state, reason, hint"), format!("retrying|{reason}|{}", error.hint));
}

fn readable_file(content: &[u8]) -> String {
    let path = scratch_directory().join(fastrand::u64(..).to_string());
    std::fs::write(&path, content).unwrap();
    std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o644)).unwrap();
    path.display().to_string()
}

#[test]
fn a_wrong_setting_is_named_and_the_mirror_goes_on_once_it_is_right() {
    let mut m = Mirror::of(NOTES);
    for (setting, value, reason) in [
        ("ramal.arcadedb_url", "", "url_missing"),
        ("ramal.arcadedb_url", "localhost:2480", "url_invalid"),
        ("ramal.arcadedb_url", "http://root:secret@localhost", "url_invalid"),
        ("ramal.arcadedb_password", "", "secret_missing"),
        ("ramal.arcadedb_token", "two words", "setting_invalid"),
        ("ramal.arcadedb_database", "a/b", "setting_invalid"),
        ("ramal.arcadedb_secret_file", "/nonexistent", "secret_file_unreadable"),
        ("ramal.arcadedb_ca_file", "postgresql.conf", "ca_file_unreadable"),
    ] {
        m.set(setting, value);
        is_misconfigured(&mut m, reason, setting);
        m.reset(setting);
    }
    m.set("ramal.arcadedb_url", &format!("{}/ ", m.graph.endpoint.url));
    m.apply("INSERT INTO note VALUES (2)");
}

#[test]
fn a_server_that_is_not_set_up_says_what_to_change() {
    let cluster = Cluster::new(&[
        "wal_level = replica",
        "ramal.arcadedb_url = ''",
        "max_worker_processes = 2",
    ]);
    let first = Mirror::on(&cluster, NOTES);
    let restart = |setting: &str| {
        cluster.configure(&[setting]);
        cluster.restart();
        first.reconnected(&cluster)
    };
    let refusal = |mut m: Mirror| m.pg.fails("55000", "SELECT ramal_mirror('note')").hint;
    assert!(refusal(first.reconnected(&cluster)).contains("wal_level = logical"));
    assert!(refusal(restart("wal_level = logical")).contains("ramal.arcadedb_url"));

    let mut m =
        restart(&format!("{}\nmax_replication_slots = 0", ArcadeEndpoint::shared().settings()));
    m.pg.run("SELECT ramal_mirror('note')");
    m.wait_for_status("state, reason", "retrying|no_free_worker");
    assert!(
        m.pg.fails("RM006", "SELECT ramal_wait('10 ms')").hint.contains("max_worker_processes")
    );
    is_misconfigured(
        &mut restart("max_worker_processes = 3"),
        "no_free_slot",
        "max_replication_slots",
    );
    let mut m = restart("max_replication_slots = 1");
    m.check();
    m.pg.run("ALTER TABLE note ADD n int");
    is_misconfigured(&mut m, "no_free_slot", "max_replication_slots");
    restart("max_replication_slots = 2").check();
}

#[test]
fn a_reload_takes_effect_without_a_restart() {
    let (mut m, _proxy, cluster) = private(&[]);
    let (worker, old) = (m.status("pid"), m.graph.clone());
    m.graph = Graph::at(&old.endpoint, &format!("{}_moved", old.name));
    cluster.configure(&[&format!("ramal.arcadedb_database = '{}'", m.graph.name)]);
    cluster.reload();
    crate::support::eventually("the new graph", || m.graph.try_cypher("RETURN 1").is_ok());
    m.apply("INSERT INTO note VALUES (2)");
    assert_eq!(m.pg.number("SELECT count(*) FROM ramal_cypher('MATCH (n:note) RETURN n')"), 2);
    assert_eq!((m.status("pid"), old.count("(:note)")), (worker, 1));
    old.endpoint.drop_database(&m.graph.name);
}

#[test]
fn a_token_or_a_password_comes_from_a_setting_or_a_file() {
    let mut m = Mirror::unmapped(NOTES);
    m.graph.create();
    let records =
        json!({"*": {"access": ["createRecord", "readRecord", "updateRecord", "deleteRecord"]}});
    let rights = json!({"types": records, "database": ["updateSchema", "updateDatabaseSettings"]});
    let request =
        json!({"name": m.db.name, "database": m.db.name, "permissions": rights}).to_string();
    let reply: serde_json::Value =
        serde_json::from_str(&m.graph.try_post("server/api-tokens", request.as_bytes()).unwrap())
            .unwrap();
    let token = reply["result"]["token"].as_str().unwrap();

    m.set("ramal.arcadedb_password", "");
    m.set("ramal.arcadedb_token", token);
    m.apply("SELECT ramal_mirror('note')");
    let stored =
        m.db.session_as(&m.db.role("user"))
            .rows("SELECT setconfig FROM pg_db_role_setting")
            .concat();
    assert!(stored.contains("ramal.arcadedb_token=sealed:") && !stored.contains(token), "{stored}");
    assert_eq!(m.db.session().value("SHOW ramal.arcadedb_token"), token);
    m.reset("ramal.arcadedb_token");
    for (id, content) in
        [(2, format!("{token}\n")), (3, format!("{}\r\n", m.graph.endpoint.password))]
    {
        m.set("ramal.arcadedb_secret_file", &readable_file(content.as_bytes()));
        m.apply(&format!("INSERT INTO note VALUES ({id})"));
        assert_eq!(m.pg.number("SELECT count(*) FROM ramal_cypher('MATCH (n:note) RETURN n')"), id);
    }
}

#[test]
fn https_is_verified() {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout - -subj /CN=localhost";
    let pem = output(
        Command::new("openssl")
            .args(request.split(' '))
            .args(["-addext", "subjectAltName=DNS:localhost"]),
    );
    let (key, certificate) = pem.split_at(pem.find("-----BEGIN CERTIFICATE").unwrap());
    let proxy = Proxy::with_tls(&ArcadeEndpoint::shared(), certificate.as_bytes(), key.as_bytes());

    let mut m = Mirror::unmapped(NOTES);
    m.set("ramal.arcadedb_url", &proxy.url);
    m.pg.run("SELECT ramal_mirror('note')");
    is_misconfigured(&mut m, "sink_untrusted", "ramal.arcadedb_ca_file");
    m.set("ramal.arcadedb_url", &proxy.url.replace("localhost", "127.0.0.1"));
    m.set("ramal.arcadedb_ca_file", &readable_file(certificate.replace('\n', "\r\n").as_bytes()));
    is_misconfigured(&mut m, "sink_untrusted", "name in its certificate");
    assert_eq!(proxy.requests("HTTP"), 0);
    m.set("ramal.arcadedb_url", &proxy.url);
    m.check();
    // Processes that exit while their helper threads are inside OpenSSL.
    for _ in 0..10 {
        m.db.session().run("SELECT ramal_cypher('RETURN 1')");
        m.set("ramal.arcadedb_url", &proxy.url);
    }
    assert_eq!(m.pg.number("SELECT count(*) FROM ramal_cypher('MATCH (n:note) RETURN n')"), 1);
}

#[test]
fn several_databases_are_mirrored_at_once_and_start_by_themselves() {
    let cluster = Cluster::new(&[]);
    let mirrors = [2, 3, 4]
        .map(|id| Mirror::on(&cluster, &format!("{NOTES}; UPDATE note SET id = {id}")).mapped());
    let _without_extension = cluster.plain_database();
    cluster.restart();
    for (index, first) in mirrors.iter().enumerate() {
        first.reconnected(&cluster).pg.run("UPDATE note SET id = id * 10");
        crate::support::eventually("the change", || first.notes() == json!([20 + index * 10]));
    }
    cluster
        .session()
        .wait_for("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'ramal mirror'", "3");
    assert!(!cluster.log().contains("mirror_halted"), "{}", cluster.log());
}
