-- After the script that takes default privileges back.
GRANT EXECUTE ON FUNCTION ramal.mirror_summary, ramal.mirror_table_states TO pg_monitor;
GRANT SELECT ON ramal.mirror_status, ramal.mirror_tables TO pg_monitor;
