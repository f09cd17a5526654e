CREATE FUNCTION ramal_mirror(
    relation regclass, label text = NULL, tenant_column name = NULL, skip name[] = NULL, columns name[] = NULL,
    on_truncate text = NULL, as_edge boolean = NULL
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_mirror IS 'Mirrors a table into the graph, or changes how; an omitted argument keeps its stored value';

CREATE FUNCTION ramal_mirror_schema(schema regnamespace)
    RETURNS TABLE (relation regclass, label text, kind text, note text) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_mirror_schema IS 'Mirrors each table of a schema that it can, and says why not for the rest';

CREATE FUNCTION ramal_mirror_edge(relation regclass, foreign_key name, label text)
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_mirror_edge IS 'Renames the edge of a foreign key; NULL leaves it out';

CREATE FUNCTION ramal_unmirror(relation regclass) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_unmirror IS 'Stops mirroring a table and removes its records from the graph';

CREATE FUNCTION ramal_wait(timeout interval = '1 minute') RETURNS pg_lsn LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_wait IS 'Returns once all that was committed before the call is in the graph';

CREATE FUNCTION ramal_cypher(query text, params jsonb = '{}') RETURNS SETOF jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_cypher IS 'Runs a read-only Cypher query on the graph, with the changes of the session''s branch';

CREATE FUNCTION ramal_verify(relation regclass = NULL)
    RETURNS TABLE (relation regclass, key jsonb, problem text) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_verify IS 'Compares the graph with the tables; no rows means that they are equal';

CREATE FUNCTION ramal_resume() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_resume IS 'Has a halted mirror try again';

CREATE FUNCTION ramal_resync(relation regclass = NULL, take_over boolean = false)
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_resync IS 'Copies a table, or everything, into the graph afresh';

-- The graph is out of reach of Postgres's privileges and policies.
REVOKE ALL ON FUNCTION ramal_mirror, ramal_mirror_schema, ramal_mirror_edge, ramal_unmirror, ramal_cypher,
    ramal_verify, ramal_resume, ramal_resync FROM PUBLIC;
