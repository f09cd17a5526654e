//! Every type of value is stored exactly, and the same by copy and by stream.

use serde_json::json;

use crate::fixture::Mirror;
use crate::support::{Database, Rng, Server, for_each_seed, skip};

const TYPES: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'so so', 'glad');
    CREATE TYPE pair AS (a int, b text);
    CREATE DOMAIN price AS numeric(30, 4);
    CREATE DOMAIN tags AS text[]";

/// A type, and the values at its edges, separated by `|`.
const EDGES: [(&str, &str); 39] = [
    ("bool", "t|f"),
    ("int2", "0|-32768|32767"),
    ("int4", "-2147483648|2147483647"),
    ("int8", "9007199254740993|-9223372036854775808|9223372036854775807"),
    (
        "numeric",
        "0|1.500|-0.00000000000000000001|1e400|123456789012345678901234567890.0123456789|NaN|Infinity|-Infinity",
    ),
    ("price", "1.5|NaN"),
    ("float4", "0|-0|0.1|1e-45|3.4028235e38|7.038531e-26|NaN|Infinity|-Infinity"),
    (
        "float8",
        "0|-0|5e-324|1.7976931348623157e308|0.30000000000000004|1e22|NaN|Infinity|-Infinity",
    ),
    (
        "date",
        "0001-01-01|9999-12-31|1582-10-10|10000-01-01|0001-12-31 BC|4713-01-01 BC|infinity|-infinity",
    ),
    (
        "timestamp",
        "0001-01-01|9999-12-31 23:59:59.999999|1969-12-31 23:59:59.999999|294276-01-01|0044-03-15 BC|infinity",
    ),
    (
        "timestamptz",
        "2026-03-29 02:30:00.12+05:45|0001-01-01 00:00+01|9999-12-31 23:00-02|-infinity",
    ),
    ("time", "00:00|24:00:00|12:34:56.789012"),
    ("timetz", "24:00:00-15:59"),
    ("interval", "1 year 2 mons -3 days 04:05:06.789|-178000000 years"),
    ("bytea", "|\\x00|\\xff00807f"),
    (
        "text",
        "| |#1:0|[#1:0]|2020-01-02T03:04:05|P1D|null|$x|007|\"\\\n\t\u{1}\u{7f}|é😀\u{2028}|{\"$bytes\": \"AA==\"}",
    ),
    ("varchar(5)", "ab  "),
    ("char(5)", "ab|"),
    ("name", "x"),
    ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("json", "{\"a\":  1, \"a\": 2}|null|\"#1:0\""),
    (
        "jsonb",
        "{\"@type\": \"x\", \"@rid\": \"#1:0\", \"$bytes\": \"AA==\"}|[1e400, 9007199254740993]|null",
    ),
    ("mood", "so so"),
    ("pair", "(1,\"a,b\")|(,)"),
    ("inet", "10.0.0.1|::1/64"),
    ("tstzrange", "[2020-01-01 00:00+02,infinity)|empty"),
    ("money", "-1234.56"),
    ("bit varying", "101|"),
    ("int8[]", "{}|{9007199254740993,NULL}|{{1,2},{3,4}}|[0:1]={1,2}"),
    ("float8[]", "{0.1,0.123456789012345678,1e300}|{NaN,Infinity,-0,5e-324}|{1,2}"),
    ("float4[]", "{0.1,3.4028235e38,1e-45}"),
    ("numeric[]", "{1.50,NaN,123456789012345678901234567890.1}"),
    ("bool[]", "{t,NULL,f}"),
    ("tags", "{\"#1:0\",\"\",NULL,\"NULL\",\"a\\\"b\"}|{{a},{b}}"),
    ("date[]", "{2020-01-02,infinity,\"0044-03-15 BC\"}"),
    ("timestamptz[]", "{\"2020-01-02 03:04:05.678+02\",infinity}"),
    ("bytea[]", "{\"\\\\x00ff\",NULL}"),
    ("jsonb[]", "{\"{\\\"@type\\\": 1}\"}"),
    ("mood[]", "{sad,\"so so\"}"),
];

fn random_value(rng: &mut Rng, (sql_type, edges): (&str, &str)) -> Option<String> {
    let digits = |rng: &mut Rng, most: usize| {
        (0..rng.usize(1..most)).map(|_| rng.digit(10)).collect::<String>()
    };
    let day =
        |rng: &mut Rng| format!("{:04}-{}-{}", rng.u16(1..12_000), rng.u8(1..=12), rng.u8(1..=28));
    Some(match sql_type {
        _ if rng.u8(..8) == 0 => return None,
        "int8" => rng.i64(..).to_string(),
        "numeric" => format!("-{}.{}", digits(rng, 60), digits(rng, 60)),
        "float4" => format!("{:e}", f32::from_bits(rng.u32(..))),
        "float8" => format!("{:e}", f64::from_bits(rng.u64(..))),
        "float8[]" => format!("{{{:e},{:e}}}", f64::from_bits(rng.u64(..)), rng.f64()),
        "date" => day(rng),
        "timestamp" | "timestamptz" => {
            format!(
                "{} {}:{}:{}.{}+03",
                day(rng),
                rng.u8(..24),
                rng.u8(..60),
                rng.u8(..60),
                digits(rng, 7)
            )
        }
        "bytea" => format!(
            "\\x{}",
            (0..rng.usize(..40)).map(|_| format!("{:02x}", rng.u8(..))).collect::<String>()
        ),
        "text" => (0..rng.usize(..20))
            .map(|_| if rng.bool() { rng.char('\u{1}'..'\u{80}') } else { rng.char('\u{1}'..) })
            .collect(),
        _ => rng.choice(edges.split('|').collect::<Vec<_>>())?.into(),
    })
}

fn literal(value: Option<String>) -> String {
    value.map_or("NULL".into(), |text| format!("'{}'", text.replace('\'', "''")))
}

#[test]
fn every_type_round_trips_the_same_by_copy_and_by_stream() {
    let columns: String =
        EDGES.iter().enumerate().map(|(index, (name, _))| format!(", c{index} {name}")).collect();
    let tables = ["copied", "inserted", "updated"]
        .map(|name| format!("CREATE TABLE {name} (id int PRIMARY KEY{columns})"));
    for_each_seed(1, 40, |rng| {
        let mut m = Mirror::unmapped(&format!("{TYPES}; {}", tables.join(";")));
        // None of these may show in the graph.
        let settings = [
            ("DateStyle", "German"),
            ("TimeZone", "Asia/Kathmandu"),
            ("IntervalStyle", "iso_8601"),
        ];
        for (setting, value) in
            settings.into_iter().chain([("extra_float_digits", "-5"), ("bytea_output", "escape")])
        {
            m.set(setting, value);
        }
        for id in 0..150 {
            let edge = |edges: &str| edges.split('|').nth(id).map(String::from);
            let cells =
                EDGES.map(|column| literal(edge(column.1).or_else(|| random_value(rng, column))));
            m.pg.run(&format!("INSERT INTO copied VALUES ({id}, {})", cells.join(", ")));
        }
        m.pg.run("INSERT INTO updated SELECT * FROM copied; UPDATE updated SET id = -id; UPDATE updated SET id = (1 - id) % 150 + 1000");
        m.pg.run("UPDATE updated SET id = id - 1000");
        // A table without lists is copied by another statement.
        let scalars = EDGES
            .iter()
            .enumerate()
            .filter(|(_, (name, _))| !name.ends_with("[]") && *name != "tags");
        let scalars: String = scalars.map(|(index, _)| format!(", c{index}")).collect();
        m.pg.run(&format!("CREATE TABLE plain AS SELECT id{scalars} FROM copied; ALTER TABLE plain ADD PRIMARY KEY (id)"));
        let mut m = m.mapped();
        let all: Vec<String> = (0..EDGES.len()).map(|index| format!("c{index}")).collect();
        let properties = all
            .iter()
            .map(|name| format!("n.{name}, n.{name}__text"))
            .collect::<Vec<_>>()
            .join(", ");
        let all = all.join(", ");
        m.apply(&format!(
            "INSERT INTO inserted SELECT * FROM copied;
             UPDATE updated u SET ({all}) = (SELECT {all} FROM copied WHERE id = u.id)"
        ));
        let stored = |m: &Mirror, label: &str| {
            m.graph
                .try_text(
                    "cypher",
                    &format!("MATCH (n:{label}) RETURN [{properties}] AS v ORDER BY n.id"),
                )
                .unwrap()
        };
        let copied = stored(&m, "copied");
        assert!(copied.contains("\"returned\":150"));
        assert!(copied == stored(&m, "inserted") && copied == stored(&m, "updated"));
        // So are many new rows of it in the stream.
        m.apply(&format!(
            "INSERT INTO plain SELECT id + 150 * i{scalars} FROM copied, generate_series(1, 7) i"
        ));
        assert_eq!(m.verify(), [""; 0]);
        m.apply("SELECT ramal_resync('updated')");
        assert!(copied == stored(&m, "updated"));
    });
}

#[test]
fn properties_have_their_declared_types_and_a_text_for_what_those_cannot_hold() {
    let m = Mirror::of(
        "CREATE TABLE t (id int2 PRIMARY KEY, n numeric, r float4, f float8, at timestamptz, d date, b bytea, l int[], j jsonb, y bool);
         INSERT INTO t (id, n, d, at) VALUES (1, 'NaN', 'infinity', '2020-01-01 02:00:00.5+02')",
    );
    let found = &m.graph.sql("SELECT FROM schema:types WHERE name = 't'")[0];
    let declared = found["properties"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|p| !p["name"].as_str().unwrap().contains("__"));
    let declared: serde_json::Value =
        declared.map(|p| (p["name"].as_str().unwrap(), p["type"].clone())).collect();
    let expected = json!({"id": "LONG", "n": "DECIMAL", "r": "FLOAT", "f": "DOUBLE", "at": "DATETIME_MICROS", "d": "DATE",
        "b": "BINARY", "l": "LIST", "j": "STRING", "y": "BOOLEAN"});
    assert_eq!(declared, expected);
    assert_eq!(
        (&found["indexes"][0]["unique"], &found["indexes"][0]["properties"]),
        (&json!(true), &json!(["id"]))
    );
    let stored =
        json!({"id": 1, "n__text": "NaN", "d__text": "infinity", "at": "2020-01-01 00:00:00.500"});
    assert_eq!(m.graph.value("MATCH (n:t) RETURN properties(n)"), stored);
}

#[test]
fn keys_that_are_nearly_equal_stay_apart() {
    let pairs = [
        ("int8", "9007199254740993", "9007199254740992"),
        ("numeric", "0.123456789012345678901234567891", "0.123456789012345678901234567892"),
        ("float8", "0.3", "0.30000000000000004"),
        ("float4", "0.1", "0.10000001"),
        ("timestamp", "2020-01-01 00:00:00.000001", "2020-01-01 00:00:00.000002"),
        ("text", "a", "A"),
        ("varchar", "1", "01"),
        ("text", "2020-01-01T00:00", "2020-01-01T00:00:00"),
        ("bytea", "\\x00", "\\x0000"),
        ("bool", "t", "f"),
        ("mood", "sad", "glad"),
        ("int[]", "{1}", "{{1}}"),
        ("time", "24:00:00", "00:00:00"),
    ];
    let each = |statement: &str| {
        let one = |(index, (sql_type, a, b)): (usize, &(&str, &str, &str))| {
            statement
                .replace('#', &index.to_string())
                .replace("$t", sql_type)
                .replace("$a", a)
                .replace("$b", b)
                + ";"
        };
        pairs.iter().enumerate().map(one).collect::<String>()
    };
    let mut m = Mirror::of(&format!(
        "{TYPES}; {}",
        each("CREATE TABLE p# (id $t PRIMARY KEY, n int); CREATE TABLE c# (id int PRIMARY KEY, p $t REFERENCES p# ON DELETE CASCADE);
              INSERT INTO p# VALUES ('$a', 1); INSERT INTO c# VALUES (1, '$a')")
    ));
    m.apply(&each("INSERT INTO p# VALUES ('$b', 2); INSERT INTO c# VALUES (2, '$b'), (3, '$a')"));
    m.apply(&each("UPDATE p# SET n = 3 WHERE id = '$b'; UPDATE c# SET p = '$b' WHERE id = 1"));
    assert_eq!(m.verify(), [""; 0]);
    m.apply(&each("DELETE FROM p# WHERE id = '$a'"));
    assert_eq!(m.graph.count("()-[:P]->({n: 3})"), 2 * pairs.len() as u64);
}

#[test]
fn a_key_with_the_name_of_a_typed_parameter_is_a_key() {
    let mut m = Mirror::of(
        r#"CREATE TABLE a ("$bytes" text PRIMARY KEY, n int); INSERT INTO a VALUES ('AAAA');
           CREATE TABLE b ("$int8" int PRIMARY KEY); INSERT INTO b VALUES (0)"#,
    );
    m.apply(
        "INSERT INTO a SELECT generate_series(1000, 2500); INSERT INTO b SELECT generate_series(1, 1500)",
    );
}

#[test]
fn generated_columns_are_copied_and_streamed() {
    let mut m = Mirror::of(
        "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
         INSERT INTO t (n) VALUES (1)",
    );
    if m.db.server.major_version() >= 18 {
        m.apply("ALTER TABLE t ADD thrice int GENERATED ALWAYS AS (3 * n) VIRTUAL");
    }
    m.apply("INSERT INTO t (n) VALUES (2); UPDATE t SET n = n + 10");
    assert_eq!(m.graph.column("MATCH (n:t) RETURN n.twice ORDER BY n.id"), json!([22, 24]));
}

#[test]
fn text_arrives_as_unicode_from_any_server_encoding() {
    for (encoding, bytes, expected) in
        [("LATIN1", "caf\\351", "café"), ("SQL_ASCII", "caf\\303\\251 \\351", "café \\xe9")]
    {
        let db = Database::create(
            &Server::shared(),
            &format!("ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"),
        );
        let mut m = Mirror::of_database(db);
        m.pg.run(&format!(
            "CREATE EXTENSION ramal; CREATE TABLE \"thé\" (id text PRIMARY KEY, \"clé\" text[]);
             INSERT INTO \"thé\" VALUES (E'{bytes}', ARRAY[E'{bytes}'])"
        ));
        let mut m = m.mapped();
        m.pg.run("INSERT INTO \"thé\" SELECT id || '2', \"clé\" FROM \"thé\"; ");
        m.wait();
        let stored = m.graph.column("MATCH (n:`thé`) RETURN [n.id, n.`clé`] ORDER BY n.id");
        assert_eq!(stored, json!([[expected, [expected]], [format!("{expected}2"), [expected]]]));
        assert_eq!(m.verify(), [""; 0]);
        assert_eq!(m.pg.value("SELECT r ->> 'v' FROM ramal_cypher('MATCH (n:`thé`) RETURN n.`clé`[0] AS v LIMIT 1') r"), expected);
    }
}

#[test]
fn a_type_that_only_has_the_name_of_another_is_its_text() {
    let mut m = Mirror::of(
        "CREATE TYPE vector AS (x float8, y text); CREATE TABLE t (id int PRIMARY KEY, v vector, owner text);
         INSERT INTO t VALUES (1, (1.5, ']'), 'ann')",
    );
    m.pg.run("INSERT INTO t SELECT 2, v, owner FROM t");
    m.wait();
    assert_eq!(
        m.graph.column("MATCH (n:t) RETURN [n.v, n.owner]"),
        json!([["(1.5,])", "ann"], ["(1.5,])", "ann"]])
    );
}

#[test]
fn a_vector_is_an_array_of_floats() {
    let mut m = Mirror::unmapped("");
    if m.pg.try_run("CREATE EXTENSION vector").is_err() {
        return skip("pgvector is not installed");
    }
    m.pg.run("CREATE TABLE t (id int PRIMARY KEY, v vector(3)); INSERT INTO t VALUES (1, '[0.1,-2,1e-30]')");
    let mut m = m.mapped();
    m.apply("INSERT INTO t VALUES (2, '[1,2,3]'), (3, NULL)");
    assert_eq!(
        m.graph.column("MATCH (n:t) RETURN n.v ORDER BY n.id"),
        json!([[0.1, -2.0, 1e-30], [1.0, 2.0, 3.0], null])
    );
    assert_eq!(m.verify(), [""; 0]);
}
