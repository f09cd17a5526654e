use crate::{CREDITS, shop, stale_rows};

#[test]
fn a_fork_has_the_same_changes_and_goes_its_own_way() {
    let (_db, mut main, mut branch) = shop("");
    branch.run("UPDATE customer SET credit = 1, email = 'new@x' WHERE id = 1; SELECT * FROM orders WHERE id = 2");
    branch.run("BEGIN; DELETE FROM customer WHERE id = 3; SELECT ramal_fork('b', 'f'); UPDATE customer SET credit = 2 WHERE id = 2; COMMIT");
    assert_eq!(branch.value(&format!("SELECT ramal_current(), ({CREDITS})")), "f|1:1 2:2");
    branch.fails("23505", "UPDATE customer SET email = 'new@x' WHERE id = 2");
    assert_eq!(
        main.rows("SELECT name, forked_from, writes FROM ramal.branches ORDER BY 1"),
        ["b|NULL|2", "f|b|3"]
    );
    main.run("SELECT ramal_discard('b'); SELECT ramal_fork('f', 'b', enter => false); UPDATE orders SET total = 0");
    assert_eq!(stale_rows(&mut main), [r#"orders|{"id": 2}|changed|read"#]);
    main.run("SELECT ramal_merge('f', 'ignore')");
    assert_eq!(main.value(CREDITS), "1:1 2:2");
    main.fails("RM002", "SELECT ramal_fork('f')");
}

#[test]
fn three_forks_are_scored_and_the_best_merges() {
    let (_db, mut main, mut plan) = shop("");
    plan.run("UPDATE customer SET credit = 50");
    let scores = [("low", -10), ("high", 30), ("middle", 10)].map(|(name, bonus)| {
        plan.run(&format!("SELECT ramal_fork('b', '{name}'); UPDATE customer SET credit = credit + {bonus} WHERE id < 3"));
        (plan.number("SELECT sum(credit) FROM customer"), name)
    });
    assert_eq!(scores.map(|(score, _)| score), [130, 210, 170]);
    main.run(&format!("SELECT ramal_merge('{}')", scores.iter().max().unwrap().1));
    main.run("SELECT ramal_discard(name) FROM ramal.branches WHERE status = 'open'");
    assert_eq!(main.value(CREDITS), "1:80 2:80 3:50");
    assert_eq!(
        main.value("SELECT string_agg(status, ' ' ORDER BY name) FROM ramal.branches"),
        "discarded merged discarded discarded"
    );
}
