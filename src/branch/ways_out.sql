-- How the role $1, or a role that it can become, could write main through another connection.
WITH reachable AS (SELECT oid, rolname, rolsuper FROM pg_roles WHERE pg_has_role($1, oid, 'MEMBER'))
SELECT 'is a superuser, or can become one' FROM reachable WHERE rolsuper
UNION ALL
SELECT format('has the rights of %s', rolname)
FROM reachable
WHERE rolname IN ('pg_execute_server_program', 'pg_write_server_files')
UNION ALL
SELECT format('can call %s', p.oid::regprocedure)
FROM reachable r, pg_proc p
WHERE (p.probin = '$libdir/dblink' AND p.proname IN ('dblink', 'dblink_exec', 'dblink_connect', 'dblink_connect_u')
        OR p.probin = '$libdir/pg_cron' AND p.proname LIKE 'schedule%')
    AND has_function_privilege(r.oid, p.oid, 'EXECUTE')
    AND has_schema_privilege(r.oid, p.pronamespace, 'USAGE')
