-- What users asked for. It is dumped, so it holds names, which an event trigger keeps up to date.
CREATE TABLE ramal.mirror_mappings (
    relation regclass PRIMARY KEY,
    label text,
    tenant_column name,
    skip name[] NOT NULL DEFAULT '{}',
    columns name[],
    on_truncate text NOT NULL DEFAULT 'halt' CHECK (on_truncate IN ('halt', 'mirror')),
    as_edge boolean,
    -- The label of a foreign key's edge, or null for none, by the constraint's name.
    edges jsonb NOT NULL DEFAULT '{}',
    -- Raised to have the table copied again.
    generation bigint NOT NULL DEFAULT 0,
    mapped_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp()
);
COMMENT ON TABLE ramal.mirror_mappings IS 'The mirrored tables; change it through ramal_mirror()';
SELECT pg_catalog.pg_extension_config_dump('ramal.mirror_mappings', '');

-- Not dumped: it is about this database's slot, which a dump does not hold.
CREATE TABLE ramal.mirror_control (
    singleton boolean PRIMARY KEY DEFAULT true CHECK (singleton),
    halt jsonb,
    lineage text,
    claiming boolean NOT NULL DEFAULT false,
    released_at pg_lsn,
    resync boolean NOT NULL DEFAULT false,
    take_over boolean NOT NULL DEFAULT false
);
COMMENT ON TABLE ramal.mirror_control IS 'What the mirror''s worker keeps across restarts; read ramal.mirror_status instead';
INSERT INTO ramal.mirror_control DEFAULT VALUES;

CREATE FUNCTION ramal.mirror_follow_insert() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_mirror_follow_insert';
COMMENT ON FUNCTION ramal.mirror_follow_insert IS 'Starts the mirror for mappings that a restore brings';
CREATE TRIGGER follow_insert AFTER INSERT ON ramal.mirror_mappings
    FOR EACH ROW EXECUTE FUNCTION ramal.mirror_follow_insert();
ALTER TABLE ramal.mirror_mappings ENABLE ALWAYS TRIGGER follow_insert;

CREATE FUNCTION ramal.mirror_follow_drop() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_mirror_follow_drop';
COMMENT ON FUNCTION ramal.mirror_follow_drop IS 'Forgets the mappings of dropped tables';
CREATE EVENT TRIGGER ramal_mirror_follow_drop ON sql_drop EXECUTE FUNCTION ramal.mirror_follow_drop();
ALTER EVENT TRIGGER ramal_mirror_follow_drop ENABLE ALWAYS;

CREATE FUNCTION ramal.mirror_follow_rename() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_mirror_follow_rename';
COMMENT ON FUNCTION ramal.mirror_follow_rename IS 'Carries new names of columns, keys and enum labels into the mappings';
CREATE EVENT TRIGGER ramal_mirror_follow_rename ON ddl_command_end EXECUTE FUNCTION ramal.mirror_follow_rename();
ALTER EVENT TRIGGER ramal_mirror_follow_rename ENABLE ALWAYS;

REVOKE ALL ON FUNCTION ramal.mirror_follow_insert, ramal.mirror_follow_drop, ramal.mirror_follow_rename FROM PUBLIC;
