//! Which types the graph has, and where its edges are.

use serde_json::json;

use crate::fixture::{Mirror, TOASTED};

const ENROLMENT: &str = "
    CREATE TABLE student (id int PRIMARY KEY);
    CREATE TABLE course (id text PRIMARY KEY);
    CREATE TABLE takes (
        course_id text REFERENCES course ON UPDATE CASCADE DEFERRABLE INITIALLY DEFERRED,
        student_id int REFERENCES student ON UPDATE CASCADE ON DELETE CASCADE,
        grade numeric, since timestamp, essay text, PRIMARY KEY (student_id, course_id));
    INSERT INTO student VALUES (1), (2); INSERT INTO course VALUES ('a'), ('b');
    INSERT INTO takes VALUES ('a', 1, 1.50, '2020-01-01 00:00:00.000001'), ('b', 1, 'NaN', NULL), ('a', 2, 3, NULL)";

fn patterns(m: &Mirror) -> serde_json::Value {
    m.graph.column("MATCH (a)-[e]->(b) WITH DISTINCT labels(a)[0] + ' ' + type(e) + ' ' + labels(b)[0] AS p RETURN p ORDER BY p")
}

#[test]
fn edges_are_named_by_column_parent_or_constraint() {
    let mut m = Mirror::of(
        "CREATE TABLE person (id int PRIMARY KEY); INSERT INTO person VALUES (1);
         CREATE TABLE slot (day int, hour int, PRIMARY KEY (day, hour)); INSERT INTO slot VALUES (1, 1);
         CREATE TABLE \"ROOM\" (id int PRIMARY KEY, owner_id int REFERENCES person); INSERT INTO \"ROOM\" VALUES (1, 1);
         CREATE TABLE visit (id int PRIMARY KEY, owner int REFERENCES person, day int, hour int,
             FOREIGN KEY (hour, day) REFERENCES slot (hour, day), room_id int CONSTRAINT held_in REFERENCES \"ROOM\");
         CREATE TABLE move (id int PRIMARY KEY, a int, b int, c int,
             CONSTRAINT since FOREIGN KEY (a, b) REFERENCES slot, CONSTRAINT until FOREIGN KEY (a, c) REFERENCES slot);
         INSERT INTO visit VALUES (1, 1, 1, 1, 1), (2, NULL, 1, NULL, NULL); INSERT INTO move VALUES (1, 1, 1, 1)",
    );
    m.check();
    let named = [
        "ROOM OWNER person",
        "move SINCE slot",
        "move UNTIL slot",
        "visit HELD_IN ROOM",
        "visit OWNER person",
        "visit SLOT slot",
    ];
    assert_eq!(patterns(&m), json!(named));
    m.apply("SELECT ramal_mirror_edge('visit', 'visit_owner_fkey', 'Guest'), ramal_mirror_edge('move', 'until', NULL)");
    m.apply("ALTER TABLE move RENAME CONSTRAINT until TO later");
    let renamed = [
        "ROOM OWNER person",
        "move SINCE slot",
        "visit Guest person",
        "visit HELD_IN ROOM",
        "visit SLOT slot",
    ];
    assert_eq!(patterns(&m), json!(renamed));
    m.pg.fails("42710", "SELECT ramal_mirror_edge('visit', 'held_in', 'person')");
    m.pg.fails("42710", "SELECT ramal_mirror_edge('visit', 'held_in', 'Guest')");
    m.pg.fails("22023", "SELECT ramal_mirror_edge('visit', 'held_in', 'a,b')");
    m.pg.fails("22023", "SELECT ramal_mirror_edge('visit', 'visit_pkey', 'X')");
}

#[test]
fn a_join_table_is_an_edge_with_all_its_columns() {
    let mut m = Mirror::of(ENROLMENT);
    m.check();
    assert_eq!(patterns(&m), json!(["student TAKES course"]));
    let first = json!({"student_id": 2, "course_id": "a", "grade": 3});
    assert_eq!(m.graph.value("MATCH (:student {id: 2})-[e]->() RETURN properties(e)"), first);
    m.apply(&format!("UPDATE takes SET essay = {TOASTED}; INSERT INTO takes VALUES ('b', 2)"));
    m.apply("UPDATE takes SET grade = 2 WHERE course_id = 'b'; DELETE FROM takes WHERE (student_id, course_id) = (2, 'b')");
    m.apply(
        "UPDATE takes SET course_id = 'b' WHERE student_id = 2; UPDATE student SET id = id + 10",
    );
    assert_eq!(
        m.graph.column("MATCH ()-[e:TAKES]->() RETURN size(e.essay)"),
        json!([12800, 12800, 12800])
    );
    m.apply("DELETE FROM student WHERE id = 12");
}

#[test]
fn a_hubs_join_rows_are_found_from_either_end() {
    // The hub 0 also leads to itself and to 1, which have many edges too; and some lead back to it.
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p SELECT generate_series(0, 1300);
         CREATE TABLE j (a int REFERENCES p, b int REFERENCES p, n int, PRIMARY KEY (a, b));
         INSERT INTO j SELECT 0, generate_series(0, 1200) UNION SELECT generate_series(1, 50), 0
             UNION SELECT generate_series(1, 50), 1",
    );
    m.apply("UPDATE j SET n = 10 * a + b");
    m.apply("UPDATE j SET b = b + 100 WHERE a = 0 AND b > 1150");
    m.apply("DELETE FROM j WHERE a = 0 AND b % 20 < 2");
    assert_eq!(m.verify(), [""; 0]);
    m.graph.cypher("MATCH (:p {id: 0})-[e:J]->(:p {id: 7}) DELETE e");
    assert_eq!(m.verify(), [r#"j|{"a": 0, "b": 7}|missing"#]);
    m.apply("SELECT ramal_resync('j')");
}

#[test]
fn join_rows_whose_keys_differ_only_in_spelling_stay_apart() {
    // With 1,100 edges, they are found from the other end.
    for others in [0, 1100] {
        let mut m = Mirror::of(&format!(
            "CREATE TABLE p (id char(5) PRIMARY KEY); INSERT INTO p VALUES ('a'), ('b');
             CREATE TABLE j (a varchar REFERENCES p, b varchar REFERENCES p, n int, PRIMARY KEY (a, b));
             INSERT INTO p SELECT generate_series(1, {others}); INSERT INTO j SELECT 'a', generate_series(1, {others});
             INSERT INTO j VALUES ('a', 'b', 1), ('a ', 'b', 2), ('a', 'b ', 3)"
        ));
        assert_eq!(m.verify(), [""; 0]);
        m.apply("UPDATE j SET n = 5 WHERE n = 1");
        m.apply("UPDATE j SET a = 'a  ' WHERE n = 3");
        m.apply("UPDATE j SET b = 'a ' WHERE n = 3");
        m.apply("SELECT ramal_resync('j')");
        m.apply("DELETE FROM j WHERE n = 2");
    }
}

#[test]
fn a_resync_removes_the_second_edge_of_a_join_row() {
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY); INSERT INTO p VALUES (1), (2);
         CREATE TABLE j (a int REFERENCES p, b int REFERENCES p, PRIMARY KEY (a, b)); INSERT INTO j VALUES (1, 2), (2, 1)",
    );
    m.graph.cypher("MATCH (a:p {id: 1}), (b:p {id: 2}) CREATE (a)-[:J {a: 1, b: 2}]->(b)");
    assert_eq!(m.verify(), [r#"j|{"a": 1, "b": 2}|extra"#]);
    m.apply("SELECT ramal_resync('j')");
}

#[test]
fn a_join_row_waits_while_an_end_is_missing() {
    let mut m = Mirror::of(ENROLMENT);
    m.apply("SET session_replication_role = replica; DELETE FROM course WHERE id = 'a'; INSERT INTO takes VALUES ('c', 3)");
    assert_eq!(m.graph.count("()-[:TAKES]->()"), 1);
    assert_eq!(m.verify(), [""; 0]);
    m.apply("UPDATE takes SET grade = 7 WHERE student_id = 2; INSERT INTO course VALUES ('c')");
    m.apply("INSERT INTO course VALUES ('a'); INSERT INTO student VALUES (3)");
    assert_eq!((m.graph.count("()-[:TAKES]->()"), m.graph.count("(:TAKES__orphan)")), (4, 0));
}

#[test]
fn a_join_table_is_a_vertex_when_told_or_referenced_or_without_its_ends() {
    let mut m = Mirror::unmapped(ENROLMENT);
    m.pg.fails("22023", "SELECT ramal_mirror('takes', as_edge => true)");
    m.apply("SELECT ramal_mirror('takes'), ramal_mirror('student')");
    assert_eq!(patterns(&m), json!(["takes STUDENT student"]));
    m.apply("SELECT ramal_mirror('course')");
    assert_eq!(patterns(&m), json!(["student TAKES course"]));
    m.apply("CREATE TABLE remark (s int, c text, FOREIGN KEY (s, c) REFERENCES takes)");
    assert_eq!(patterns(&m), json!(["takes COURSE course", "takes STUDENT student"]));
    m.apply("DROP TABLE remark; SELECT ramal_mirror('takes', label => 'Enrolled')");
    assert_eq!(patterns(&m), json!(["student Enrolled course"]));
    m.pg.fails("22023", "SELECT ramal_mirror('takes', as_edge => true), ramal_unmirror('course')");
    m.apply("SELECT ramal_mirror('takes', as_edge => false)");
    assert_eq!(patterns(&m), json!(["Enrolled COURSE course", "Enrolled STUDENT student"]));
}

#[test]
fn a_not_valid_key_is_an_edge_exactly_where_it_matches() {
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY, p_id int);
         INSERT INTO p VALUES (1); INSERT INTO c VALUES (1, 1), (2, 2), (3, 3), (4, 3);
         ALTER TABLE c ADD FOREIGN KEY (p_id) REFERENCES p NOT VALID",
    );
    m.check();
    assert_eq!(m.graph.count("()-[:P]->()"), 1);
    m.apply("INSERT INTO p VALUES (3); UPDATE c SET p_id = 1 WHERE id = 2");
    m.apply("INSERT INTO p VALUES (2)");
    assert_eq!(
        m.graph.column("MATCH (c)-[:P]->(p) RETURN [c.id, p.id] ORDER BY c.id"),
        json!([[1, 1], [2, 1], [3, 3], [4, 3]])
    );
    assert_eq!(
        m.graph.value("MATCH (c:c {id: 3}) RETURN properties(c)"),
        json!({"id": 3, "p_id": 3})
    );
}

#[test]
fn deferred_keys_and_cycles_hold_across_the_parts_of_a_large_transaction() {
    let mut m = Mirror::of(
        "CREATE TABLE a (id int PRIMARY KEY, b_id int, next_id int REFERENCES a DEFERRABLE INITIALLY DEFERRED);
         CREATE TABLE b (id int PRIMARY KEY, a_id int REFERENCES a DEFERRABLE INITIALLY DEFERRED);
         ALTER TABLE a ADD FOREIGN KEY (b_id) REFERENCES b DEFERRABLE INITIALLY DEFERRED;
         CREATE TABLE filler (id int PRIMARY KEY)",
    );
    let filler = "INSERT INTO filler SELECT generate_series(1, 4500); DELETE FROM filler";
    m.apply(&format!(
        "INSERT INTO a SELECT i, i % 3, (i + 150) % 300 FROM generate_series(0, 299) i; {filler};
         INSERT INTO b SELECT i, i FROM generate_series(0, 2) i"
    ));
    m.apply(&format!("DELETE FROM b; DELETE FROM a WHERE id = 7; {filler}; INSERT INTO b VALUES (0, 7), (1, 7), (2, 7); INSERT INTO a VALUES (7, 0, 7)"));
    assert_eq!(m.graph.count("()-->()"), 603);
}

#[test]
fn a_reference_to_a_unique_column_follows_its_value() {
    let mut m = Mirror::of(
        "CREATE TABLE p (id int PRIMARY KEY, code text UNIQUE);
         CREATE TABLE follows (id int PRIMARY KEY, code text REFERENCES p (code) ON UPDATE CASCADE);
         CREATE TABLE stays (id int PRIMARY KEY, code text REFERENCES p (code) DEFERRABLE INITIALLY DEFERRED);
         INSERT INTO p VALUES (1, 'a'), (2, 'b'), (3, NULL); INSERT INTO follows VALUES (1, 'a'); INSERT INTO stays VALUES (1, 'a')",
    );
    m.apply("UPDATE p SET code = 'x' WHERE id = 1; UPDATE p SET code = 'a' WHERE id = 2; UPDATE p SET code = 'b' WHERE id = 1");
    assert_eq!(
        m.graph.column("MATCH (c)-->(p) RETURN [labels(c)[0], p.id] ORDER BY p.id"),
        json!([["follows", 1], ["stays", 2]])
    );
    m.apply("UPDATE p SET id = 9 WHERE id = 2");
    m.apply("DELETE FROM p WHERE id = 9; UPDATE p SET code = 'a' WHERE id = 3");
}

#[test]
fn a_key_matches_as_postgres_compares_it() {
    let pairs = [
        ("citext", "citext", "Ann@Example.org", "ann@EXAMPLE.org"),
        ("numeric", "numeric", "1.5", "1.500"),
        ("numeric", "int", "10.00", "10"),
        ("int8", "int2", "7", "7"),
        ("char(5)", "varchar", "ab", "ab"),
        ("text", "char(5)", "ab", "ab"),
        ("timestamp", "date", "2020-01-02", "2020-01-02"),
        ("float8", "int", "3", "3"),
    ];
    let mut m = Mirror::unmapped("CREATE EXTENSION citext");
    for (index, (parent, child, key, reference)) in pairs.into_iter().enumerate() {
        m.pg.run(&format!(
            "CREATE TABLE p{index} (id {parent} PRIMARY KEY); INSERT INTO p{index} VALUES ('{key}');
             CREATE TABLE c{index} (id int PRIMARY KEY, p {child} REFERENCES p{index}); INSERT INTO c{index} VALUES (1, '{reference}')"
        ));
    }
    let mut m = m.mapped();
    m.apply(
        &(0..pairs.len())
            .map(|index| format!("INSERT INTO c{index} SELECT 2, p FROM c{index};"))
            .collect::<String>(),
    );
    assert_eq!(m.graph.count("()-[:P]->()"), 2 * pairs.len() as u64);
    assert_eq!(m.verify(), [""; 0]);
}

#[test]
fn a_parent_that_is_mirrored_later_or_no_longer_gains_and_loses_its_edges() {
    let mut m = Mirror::unmapped(
        "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY, p_id int REFERENCES p);
         INSERT INTO p VALUES (1); INSERT INTO c VALUES (1, 1)",
    );
    m.apply("SELECT ramal_mirror('c')");
    m.apply("SELECT ramal_mirror('p'); INSERT INTO c VALUES (2, 1)");
    assert_eq!(m.graph.count("(:c)-[:P]->(:p)"), 2);
    m.apply("SELECT ramal_unmirror('p')");
    assert_eq!((m.graph.count("(:p)"), m.graph.count("()-->()"), m.graph.count("(:c)")), (0, 0, 2));
}

#[test]
fn partitions_map_to_their_root_with_their_foreign_keys() {
    let mut m = Mirror::of(
        "CREATE TABLE shop (id int PRIMARY KEY); INSERT INTO shop VALUES (1);
         CREATE TABLE sale (id int, year int, shop_id int, note text, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
         CREATE TABLE old (gone int, note text, shop_id int REFERENCES shop, year int NOT NULL, id int NOT NULL);
         ALTER TABLE old DROP gone; ALTER TABLE sale ATTACH PARTITION old FOR VALUES IN (1);
         CREATE TABLE new PARTITION OF sale FOR VALUES IN (2, 3) PARTITION BY LIST (year);
         CREATE TABLE two PARTITION OF new (FOREIGN KEY (shop_id) REFERENCES shop) FOR VALUES IN (2);
         CREATE TABLE three PARTITION OF new FOR VALUES IN (3);
         CREATE TABLE refund (id int PRIMARY KEY, s int, y int, FOREIGN KEY (s, y) REFERENCES sale ON UPDATE CASCADE);
         INSERT INTO sale VALUES (1, 1, 1, 'a'), (2, 2, 1, 'b'), (3, 3, 1, 'c'), (4, 3, 9, 'd'); INSERT INTO refund VALUES (1, 1, 1)",
    );
    m.check();
    assert_eq!(patterns(&m), json!(["refund SALE sale", "sale SHOP shop"]));
    m.apply(&format!("UPDATE sale SET note = {TOASTED}"));
    m.apply("UPDATE sale SET year = 3 WHERE id = 1; INSERT INTO sale VALUES (5, 1, 1); INSERT INTO shop VALUES (9)");
    assert_eq!(m.graph.count("(:sale)-[:SHOP]->()"), 5);
    assert!(m.pg.fails("22023", "SELECT ramal_mirror('two')").hint.contains("public.sale"));
}

#[test]
fn odd_names_stay_names() {
    let mut m = Mirror::of(
        r#"CREATE SCHEMA "a b";
           CREATE TABLE "a b"."t`1\" ("k`) DETACH DELETE n //" int PRIMARY KEY, "é😀" text, "$p0" date, "$p0__text" text, "a.b" int);
           CREATE TABLE "match" ("select" int PRIMARY KEY, "x'"";y_id" int REFERENCES "a b"."t`1\", "a,b" int REFERENCES "match");
           CREATE TABLE "Match" (id int PRIMARY KEY);
           INSERT INTO "a b"."t`1\" VALUES (1, 'x', '2020-01-01', 'own', 2); INSERT INTO "match" VALUES (1, 1, 1);
           SELECT ramal_mirror_schema('"a b"')"#,
    );
    m.apply(r#"UPDATE "a b"."t`1\" SET "é😀" = 'y'; INSERT INTO "match" VALUES (2, 1); INSERT INTO "Match" VALUES (1)"#);
    assert_eq!(patterns(&m), json!(["match MATCH_A_B_FKEY match", "match X'\";Y a b.t`1\\"]));
    m.apply(r#"ALTER TABLE "a b"."t`1\" DROP "a.b"; SELECT ramal_resync()"#);
    assert_eq!(m.verify(), [""; 0]);

    m.pg.run(r#"ALTER TABLE "Match" ADD "@type" text DEFAULT 'a', ADD "@rid" text DEFAULT 'b'"#);
    m.wait();
    assert_eq!(
        m.graph.value("MATCH (n:Match) RETURN properties(n)"),
        json!({"id": 1, "_@type_": "a", "_@rid_": "b"})
    );
}

/// At ArcadeDB's own limit of 1,000 clauses it takes 500 keys.
#[test]
fn a_parent_can_have_more_keys_to_it_than_arcadedb_allows_clauses_in_a_row() {
    let keys: String = (0..70).map(|n| format!(", p{n} int DEFAULT 1 REFERENCES p")).collect();
    let mut m = Mirror::of(&format!(
        "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY{keys}); INSERT INTO p VALUES (1)"
    ));
    m.graph.sql("ALTER DATABASE `arcadedb.cypher.maxClauses` 130");
    m.pg.run("SET session_replication_role = replica");
    for change in ["INSERT INTO c VALUES (1)", "DELETE FROM p", "INSERT INTO p VALUES (1)"] {
        m.apply(change);
    }
}
