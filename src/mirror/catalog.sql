-- Everything that decides the shape of the graph, as one JSON document: see model/catalog.rs.
-- It reads catalog rows, not caches, so that all of it is as of one snapshot.
WITH RECURSIVE
members AS (
    SELECT c.oid AS root, c.oid AS relation, 0::int8 AS attachment
    FROM ramal.mirror_mappings m JOIN pg_class c ON c.oid = m.relation
    UNION ALL
    SELECT m.root, i.inhrelid, m.attachment + i.xmin::text::int8
    FROM members m JOIN pg_inherits i ON i.inhparent = m.relation JOIN pg_class c ON c.oid = i.inhrelid
    WHERE c.relispartition AND NOT i.inhdetachpending
),
attributes AS NOT MATERIALIZED (SELECT * FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped),
indexes AS NOT MATERIALIZED (
    SELECT i.*, ARRAY(
        SELECT (SELECT attname FROM attributes WHERE attrelid = i.indrelid AND attnum = k.number)
        FROM unnest(i.indkey) WITH ORDINALITY k (number, place) WHERE k.place <= i.indnkeyatts ORDER BY k.place
    ) AS columns
    FROM pg_index i WHERE i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
),
types AS NOT MATERIALIZED (
    SELECT t.*, (SELECT e.oid FROM pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid) AS element,
        ARRAY(
            SELECT atttypid FROM attributes WHERE attrelid = t.typrelid ORDER BY attnum
        ) || ARRAY(SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) AS parts
    FROM pg_type t
),
used AS (
    SELECT a.atttypid AS oid FROM ramal.mirror_mappings m JOIN attributes a ON a.attrelid = m.relation
    UNION
    SELECT inside FROM used u, LATERAL (SELECT * FROM types WHERE oid = u.oid OFFSET 0) t,
        unnest(t.parts || t.element || t.typbasetype) inside
    WHERE inside <> 0
),
families AS (
    SELECT m.root,
        json_agg(json_build_object(
            'relation', c.oid::int8, 'kind', c.relkind, 'file', c.relfilenode::int8, 'attachment', m.attachment,
            'is_logged_heap', c.relpersistence = 'p' AND c.relam = 2,
            'attributes', ARRAY(
                SELECT (SELECT attnum FROM attributes WHERE attrelid = c.oid AND attname = r.attname)
                FROM attributes r WHERE r.attrelid = m.root ORDER BY r.attnum),
            'identity', CASE WHEN c.relreplident <> 'f' THEN coalesce((
                SELECT columns FROM indexes WHERE indrelid = c.oid
                    AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
            ), '{}') END
        ) ORDER BY c.oid) AS members,
        array_agg(c.oid) AS relations
    FROM members m JOIN pg_class c ON c.oid = m.relation GROUP BY m.root
),
targets AS (SELECT DISTINCT m.root FROM members m JOIN pg_constraint f ON f.confrelid = m.relation)
SELECT json_build_object(
    'mappings', 'ramal.mirror_mappings'::regclass::oid::int8,
    'horizon', pg_snapshot_xmin(pg_current_snapshot())::text::int8 % 4294967296,
    'types', (
        SELECT coalesce(json_object_agg(t.oid, json_build_object(
            'name', t.typname, 'builtin', t.typnamespace = 'pg_catalog'::regnamespace, 'modifier', t.typtypmod,
            'extension', (
                SELECT extname FROM pg_depend d JOIN pg_extension x ON x.oid = d.refobjid
                WHERE d.classid = 'pg_type'::regclass AND d.objid = t.oid AND d.deptype = 'e'),
            'base', nullif(t.typbasetype, 0)::int8, 'element', t.element::int8, 'parts', t.parts::int8[],
            'relation', nullif(t.typrelid, 0)::int8,
            'fields', ARRAY(SELECT attnum FROM attributes WHERE attrelid = t.typrelid ORDER BY attnum)
        )), '{}')
        FROM used u, LATERAL (SELECT * FROM types WHERE oid = u.oid OFFSET 0) t),
    'tables', (
        SELECT coalesce(json_agg(json_build_object(
            'relation', c.oid::int8, 'schema', n.nspname, 'name', c.relname, 'mapping', m, 'members', family.members,
            'has_heirs', c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
            'referenced', c.oid IN (SELECT root FROM targets),
            'columns', ARRAY(
                SELECT json_build_object(
                    'name', attname, 'number', attnum, 'sql_type', atttypid::int8, 'modifier', atttypmod,
                    'is_virtual', attgenerated = 'v',
                    'is_loose', attcollation > 100
                        AND NOT (SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation))
                FROM attributes WHERE attrelid = c.oid ORDER BY attnum),
            'key', (
                SELECT json_build_object(
                    'columns', columns, 'primary', indisprimary, 'immediate', indimmediate,
                    'id', coalesce(
                        (SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'), indexrelid)::int8)
                FROM indexes WHERE indrelid = c.oid AND (indisprimary OR indisreplident)
                ORDER BY indisprimary DESC LIMIT 1),
            'unique_keys', ARRAY(SELECT to_json(columns) FROM indexes WHERE indrelid = c.oid AND indimmediate),
            'foreign_keys', ARRAY(
                SELECT json_build_object(
                    'name', f.conname, 'parent', f.confrelid::int8,
                    'parent_name', (
                        SELECT relname FROM pg_class
                        WHERE oid = coalesce(pg_partition_root(f.confrelid), f.confrelid)),
                    'columns', ARRAY(
                        SELECT (SELECT attname FROM attributes WHERE attrelid = f.conrelid AND attnum = number)
                        FROM unnest(f.conkey) number),
                    'referenced', ARRAY(
                        SELECT (SELECT attname FROM attributes WHERE attrelid = f.confrelid AND attnum = number)
                        FROM unnest(f.confkey) number))
                FROM pg_constraint f
                -- A temporal key (18) matches by containment, not by equality.
                WHERE f.conrelid = ANY (family.relations) AND f.contype = 'f' AND f.conparentid = 0
                    AND to_jsonb(f) -> 'conperiod' IS DISTINCT FROM 'true'
                ORDER BY f.conrelid <> c.oid, f.conname, f.oid)
        ) ORDER BY m.mapped_at, c.oid), '[]')
        FROM ramal.mirror_mappings m
        JOIN pg_class c ON c.oid = m.relation
        JOIN pg_namespace n ON n.oid = c.relnamespace
        JOIN families family ON family.root = c.oid)
)::text
