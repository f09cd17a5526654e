//! `ALTER EXTENSION ramal UPDATE` and `pg_upgrade`.

use std::path::{Path, PathBuf};

use crate::shop::Shop;
use crate::support::{Cluster, Database, Graph, Server, output};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn extension_directory() -> PathBuf {
    let shared =
        Server::shared().session().value("SELECT setting FROM pg_config WHERE name = 'SHAREDIR'");
    Path::new(&shared).join("extension")
}

/// All of the extension's objects, in words that do not depend on how they came to be.
fn definition(db: &Database) -> Vec<String> {
    let lines = db.session().rows(include_str!("definition.sql"));
    assert!(lines.iter().any(|line| line.contains("ramal_merge")));
    lines
}

/// Updates a database with open branches from `version`, and returns how its extension then differs
/// from a new one.
fn update_from(version: &str) -> Vec<String> {
    let db = Server::shared().plain_database();
    db.session().run(&format!("CREATE EXTENSION ramal VERSION '{version}'"));
    let shop = Shop::open_in(db);
    let mut session = shop.db.session();
    session.run("SELECT ramal_mirror('customer')");
    session.run("ALTER EXTENSION ramal UPDATE");
    assert_eq!(
        session.value("SELECT extversion FROM pg_extension WHERE extname = 'ramal'"),
        VERSION
    );
    shop.check_carried_to(&shop.db);
    session.run("SELECT ramal_wait()");
    assert_eq!(session.rows("SELECT * FROM ramal_verify()"), [""; 0]);

    let (updated, new) = (definition(&shop.db), definition(&Database::new()));
    let in_one = |line: &&String| updated.contains(line) != new.contains(line);
    updated.iter().chain(&new).filter(in_one).cloned().collect()
}

#[test]
fn every_release_updates_to_this_one() {
    let directory = extension_directory();
    // A made-up release keeps this test honest while there are few real ones.
    let script = std::fs::read_to_string(directory.join(format!("ramal--{VERSION}.sql"))).unwrap();
    for (version, update) in [("0.0.1", "DROP VIEW ramal.retired"), ("0.0.2", "")] {
        let old = format!("{script}\nCREATE VIEW ramal.retired AS SELECT 1;");
        std::fs::write(directory.join(format!("ramal--{version}.sql")), old).unwrap();
        std::fs::write(directory.join(format!("ramal--{version}--{VERSION}.sql")), update).unwrap();
    }
    assert_eq!(update_from("0.0.1"), [""; 0]);
    assert!(update_from("0.0.2").concat().contains("retired"));

    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("sql/released");
    for script in released.read_dir().into_iter().flatten().map(Result::unwrap) {
        std::fs::copy(script.path(), directory.join(script.file_name())).unwrap();
        let name = script.file_name().into_string().unwrap();
        assert_eq!(
            update_from(name.trim_start_matches("ramal--").trim_end_matches(".sql")),
            [""; 0]
        );
    }
}

/// From the same major version, or from the programs in `RAMAL_OLD_PG_BIN`.
#[test]
fn pg_upgrade_keeps_branches_and_mappings() {
    let new_programs = PathBuf::from(std::env::var("PG_BIN").unwrap());
    let old_programs =
        std::env::var("RAMAL_OLD_PG_BIN").map_or(new_programs.clone(), PathBuf::from);
    let (old, mut new) = (Cluster::stopped_of(&old_programs, &[]), Cluster::stopped(&[]));
    old.start();
    let shop = Shop::open(&old);
    let mut session = shop.db.session();
    session.run("SELECT ramal_mirror('customer', label => 'Buyer', skip => '{bio}')");
    session.run("SELECT ramal_wait()");
    old.stop();

    // From 17 on, pg_upgrade carries the slot over, and wants its plugin allowed where that is a setting.
    if output(new.as_owner(new_programs.join("postgres")).arg("--describe-config"))
        .contains("output_plugin_libraries")
    {
        new.configure(&["output_plugin_libraries = 'pgoutput, ramal'"]);
    }
    new.take_password_of(&old);
    let mut upgrade = new.as_owner("env");
    upgrade.env("PGPASSWORD", &old.password).arg("--chdir").arg(&new.directory);
    upgrade.arg(new_programs.join("pg_upgrade")).arg("--no-sync");
    upgrade.arg("--old-bindir").arg(&old_programs).arg("--old-datadir").arg(old.data_directory());
    upgrade.arg("--new-bindir").arg(&new_programs).arg("--new-datadir").arg(new.data_directory());
    output(upgrade.arg(format!("--old-port={}", old.port)).arg(format!("--new-port={}", new.port)));
    new.start();

    let db = shop.db.on(&new);
    shop.check_carried_to(&db);
    // The new cluster is another source to the graph, which it must be told to take over.
    let mut session = db.session();
    session.wait_for("SELECT state FROM ramal.mirror_status", "halted");
    session.run("SELECT ramal_resync(take_over => true)");
    session.run("SELECT ramal_wait()");
    let buyer =
        Graph::of(&db).cypher("MATCH (b:Buyer {name: 'new'}) RETURN b.mood AS mood, b.bio AS bio");
    assert_eq!(buyer, [serde_json::json!({"mood": "calm", "bio": null})]);
}
