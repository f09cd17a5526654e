//! Branches outlast crashes, dumps, rewrites and failovers.

use crate::shop::Shop;
use crate::support::{Cluster, Server, output, scratch_directory};

#[test]
fn branches_survive_a_crash_without_what_was_uncommitted() {
    let cluster = Cluster::new(&[]);
    let shop = Shop::open(&cluster);
    let (mut writer, mut merger) = (shop.db.session(), shop.db.session());
    writer.run("SELECT ramal_checkout('overtaken')");
    writer.run("BEGIN; DELETE FROM customer");
    merger.run("BEGIN; SELECT ramal_merge('work')");
    // A commit flushes what the others wrote, so that recovery meets it.
    cluster.session().run("CREATE TABLE flush ()");
    cluster.kill();
    cluster.start();
    shop.check_carried_to(&shop.db);
}

#[test]
fn branches_survive_a_plain_dump() {
    let shop = Shop::open(&Server::shared());
    shop.check_carried_to(&shop.db.dump_and_restore());
}

#[test]
fn branches_survive_a_parallel_restore() {
    let shop = Shop::open(&Server::shared());
    let archive = scratch_directory().join("archive").display().to_string();
    shop.db.tool("pg_dump", &["--format=custom", "--file", &archive]);
    let copy = Server::shared().plain_database();
    copy.tool("pg_restore", &["--jobs=3", "--exit-on-error", "--dbname", &copy.name, &archive]);
    shop.check_carried_to(&copy);
}

#[test]
fn branches_survive_two_dumps_into_a_cluster_where_roles_have_other_ids() {
    let (source, target) = (Cluster::new(&[]), Cluster::new(&[]));
    let shop = Shop::open(&source);
    let restored = target.plain_database();
    restored.session().run(&format!(
        "CREATE ROLE padding; CREATE ROLE {} LOGIN PASSWORD '{}'",
        shop.clerk, target.password
    ));
    restored.psql(&output(&mut shop.db.command("pg_dump")));
    shop.check_carried_to(&restored.dump_and_restore());
}

#[test]
fn branches_survive_vacuum_full() {
    let shop = Shop::open(&Server::shared());
    shop.db.session().run("VACUUM (FULL, FREEZE)");
    shop.check_carried_to(&shop.db);
}

#[test]
fn branches_are_readable_on_a_standby_and_go_on_after_its_promotion() {
    let primary = Cluster::new(&[]);
    let standby = primary.standby();
    let shop = Shop::open(&primary);
    standby.catch_up_with(&primary);
    let db = shop.db.on(&standby);
    let mut reader = db.try_connect("postgres", "-c ramal.branch=work").unwrap();
    assert_eq!(
        reader.rows("SELECT name FROM customer WHERE id IN (2, 4, 7) ORDER BY id"),
        ["theirs", "new"]
    );
    reader.fails("25006", "DELETE FROM customer");
    primary.kill();
    standby.promote();
    shop.check_carried_to(&db);
}
