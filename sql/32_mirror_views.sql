CREATE FUNCTION ramal.mirror_summary() RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_mirror_summary';
COMMENT ON FUNCTION ramal.mirror_summary IS 'The source of ramal.mirror_status';

CREATE VIEW ramal.mirror_status AS
SELECT * FROM pg_catalog.jsonb_to_record(ramal.mirror_summary()) AS status (
    state text, applied_lsn pg_lsn, lag_bytes bigint, lag interval, retained_wal bigint,
    transactions_applied bigint, transactions_skipped bigint, rows_applied bigint,
    reason text, relation regclass, op text, hint text, cause text, slot_name name, pid integer
);
COMMENT ON VIEW ramal.mirror_status IS 'The state of this database''s mirror, its lag, and why it is held up';

CREATE FUNCTION ramal.mirror_table_states() RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME', 'ramal_mirror_table_states';
COMMENT ON FUNCTION ramal.mirror_table_states IS 'The source of ramal.mirror_tables';

CREATE VIEW ramal.mirror_tables AS
SELECT m.relation, s.label, s.kind, s.edges, m.tenant_column, m.skip, m.columns, m.on_truncate, m.as_edge,
    s.state, s.rows_copied,
    (
        SELECT pg_catalog.sum(c.reltuples::bigint)::bigint FROM pg_catalog.pg_class c
        WHERE c.relkind = 'r' AND c.reltuples::bigint >= 0::bigint
            AND c.oid = ANY (m.relation::oid || ARRAY(SELECT relid::oid FROM pg_catalog.pg_partition_tree(m.relation)))
    ) AS rows_estimated,
    s.note
FROM ramal.mirror_mappings m
JOIN pg_catalog.jsonb_to_recordset(ramal.mirror_table_states())
    AS s (relation oid, label text, kind text, edges jsonb, state text, rows_copied bigint, note text)
    ON s.relation = m.relation::oid;
COMMENT ON VIEW ramal.mirror_tables IS 'Each mirrored table: its mapping, its state and the progress of its copy';

REVOKE ALL ON FUNCTION ramal.mirror_summary, ramal.mirror_table_states FROM PUBLIC;
