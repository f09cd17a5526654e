CREATE FUNCTION ramal_begin(branch text = NULL, metadata jsonb = '{}', track_reads boolean = true, enter boolean = true)
RETURNS text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_begin IS 'Creates a branch of main, enters it, and returns its name';

CREATE FUNCTION ramal_checkout(branch text, local boolean = false) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_checkout IS 'Enters a branch, or with ''main'' leaves it; local is for this transaction only';

CREATE FUNCTION ramal_current() RETURNS text PARALLEL RESTRICTED LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_current IS 'The session''s branch, or main';

CREATE FUNCTION ramal_diff(branch text)
RETURNS TABLE (relation regclass, key jsonb, kind text, before jsonb, after jsonb) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_diff IS 'The net change to each row, in order of first touch; after a merge, what landed';

CREATE FUNCTION ramal_show(branch text, max_rows integer = 20) RETURNS SETOF text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_show IS 'A branch for a person to read: a summary and the first max_rows rows of each table';

CREATE FUNCTION ramal_log(branch text)
RETURNS TABLE (
    index bigint, type text, resource regclass, action text, key jsonb, input jsonb, actor regrole, nested boolean,
    at timestamptz
) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_log IS 'The writes of a branch, oldest first';

CREATE FUNCTION ramal_stale(branch text)
RETURNS TABLE (relation regclass, key jsonb, reason text, touched text, columns text[]) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_stale IS 'The rows that have moved on main since the branch touched them: the merge''s check, without locks';

CREATE FUNCTION ramal_claim(branch text) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_claim IS 'Holds a branch still until this session merges it, releases it or ends';

CREATE FUNCTION ramal_release(branch text) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_release IS 'Ends this session''s claim on a branch';

CREATE FUNCTION ramal_merge(
    INOUT branch text, on_stale text = 'error', stale_handler regproc = NULL, actor regrole = NULL,
    authorize boolean = true, mode text = 'replay',
    OUT status text, OUT replayed bigint, OUT changed bigint, OUT records jsonb, OUT stale jsonb
) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_merge IS 'Claims a branch, checks that nothing it relied on has moved, and replays its writes on main';

CREATE FUNCTION ramal_discard(branch text) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_discard IS 'Drops a branch''s changes';

CREATE FUNCTION ramal_fork(branch text, name text = NULL, enter boolean = true) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_fork IS 'Creates an independent branch with the same changes, enters it, and returns its name';

CREATE FUNCTION ramal_rebase(branch text, prefer text = NULL) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_rebase IS 'Takes main''s current rows as the base; prefer is main or branch, for what both changed';

CREATE FUNCTION ramal_propose(branch text, reason text = NULL) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_propose IS 'Freezes a branch for review, and returns its digest';

CREATE FUNCTION ramal_withdraw(branch text) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_withdraw IS 'Opens a proposed branch again';

CREATE FUNCTION ramal_approve(
    INOUT branch text, reason text = NULL, expect text = NULL, on_stale text = 'error', stale_handler regproc = NULL,
    actor regrole = NULL, authorize boolean = true, mode text = 'replay',
    OUT status text, OUT replayed bigint, OUT changed bigint, OUT records jsonb, OUT stale jsonb
) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_approve IS 'Merges a proposal; expect is the digest that was reviewed. The right to call it makes a role a reviewer';

CREATE FUNCTION ramal_reject(branch text, reason text = NULL) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_reject IS 'Turns a proposal down; for reviewers';

CREATE FUNCTION ramal_revert(branch text, name text = NULL) RETURNS text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_revert IS 'Creates a branch that undoes a merged one, and returns its name';

CREATE FUNCTION ramal_confine(role regrole, confined boolean = true) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_confine IS 'Lets a role write only in branches, and keeps it from merging';

CREATE FUNCTION ramal_passthrough(relation regclass, enabled boolean = true) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_passthrough IS 'Has a table written for real, even from a branch';

CREATE FUNCTION ramal_prune(older_than interval) RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION ramal_prune IS 'Forgets the branches that were merged, rejected or discarded longer ago than this';

CREATE FUNCTION ramal.is_reviewer(role oid) RETURNS boolean STABLE
RETURN pg_catalog.has_function_privilege(role, '@extschema@.ramal_approve'::regproc, 'EXECUTE');
COMMENT ON FUNCTION ramal.is_reviewer IS 'Whether a role may read and decide proposals';

CREATE VIEW ramal.branches WITH (security_barrier) AS
SELECT
    name::text COLLATE "default" AS name,
    CASE
        WHEN status IN ('open', 'proposed') AND id IN (
            SELECT classid::bigint << 32 | objid::bigint
            FROM pg_catalog.pg_locks
            WHERE locktype = 'advisory' AND objsubid = 29001 AND granted
                AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())
        ) THEN 'claimed'
        ELSE status
    END AS status,
    owner,
    created_at,
    (SELECT coalesce(pg_catalog.sum(entries), 0)::bigint FROM ramal.log_statement s WHERE s.content = b.content) AS writes,
    metadata,
    forked_from,
    digest,
    proposed_by,
    proposed_at,
    proposal_reason,
    decided_by,
    decided_at,
    decision_reason,
    problem
FROM ramal.branch b
WHERE pg_catalog.pg_has_role(owner::oid, 'USAGE')
    OR digest IS NOT NULL AND ramal.is_reviewer((SELECT oid FROM pg_catalog.pg_roles WHERE rolname = current_user));
COMMENT ON VIEW ramal.branches IS 'The branches of the current role, and for a reviewer all proposals';
