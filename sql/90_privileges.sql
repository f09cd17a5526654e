-- ALTER DEFAULT PRIVILEGES may have handed the new objects to an application's role. Take all of that back first.
DO $$
DECLARE
    item record;
BEGIN
    FOR item IN
        SELECT DISTINCT
            (pg_catalog.pg_identify_object(d.classid, d.objid, 0)).identity,
            CASE WHEN p.oid IS NOT NULL THEN 'FUNCTION' WHEN n.oid IS NOT NULL THEN 'SCHEMA' ELSE 'TABLE' END AS kind,
            given.grantee
        FROM pg_catalog.pg_depend d
        LEFT JOIN pg_catalog.pg_class c ON d.classid = c.tableoid AND d.objid = c.oid
        LEFT JOIN pg_catalog.pg_proc p ON d.classid = p.tableoid AND d.objid = p.oid
        LEFT JOIN pg_catalog.pg_namespace n ON d.classid = n.tableoid AND d.objid = n.oid,
            pg_catalog.aclexplode(coalesce(c.relacl, p.proacl, n.nspacl)) AS given
        WHERE d.deptype = 'e'
            AND d.refobjid = (SELECT oid FROM pg_catalog.pg_extension WHERE extname = 'ramal')
            AND given.grantee <> coalesce(c.relowner, p.proowner, n.nspowner)
            -- What the other scripts grant to PUBLIC stays.
            AND (given.grantee <> 0 OR c.relkind IN ('r', 'S') OR n.nspname = 'ramal_store')
    LOOP
        EXECUTE pg_catalog.format(
            'REVOKE ALL ON %s %s FROM %s', item.kind, item.identity,
            CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END
        );
    END LOOP;
END
$$;

REVOKE ALL ON ramal.branches FROM PUBLIC;
GRANT SELECT ON ramal.branches TO PUBLIC;
GRANT EXECUTE ON FUNCTION ramal.notify, ramal.is_reviewer, ramal_begin, ramal_checkout, ramal_current, ramal_diff,
    ramal_show, ramal_log, ramal_stale, ramal_claim, ramal_release, ramal_merge, ramal_discard, ramal_fork, ramal_rebase,
    ramal_propose, ramal_withdraw, ramal_reject, ramal_revert TO PUBLIC;
REVOKE ALL ON FUNCTION ramal_approve, ramal_confine, ramal_passthrough, ramal_prune FROM PUBLIC;
