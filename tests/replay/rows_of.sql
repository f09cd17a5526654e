CREATE SCHEMA replay;
GRANT USAGE ON SCHEMA replay TO PUBLIC;

CREATE FUNCTION replay.rows_of(relation regclass, OUT rows text) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT string_agg(r, '' '' ORDER BY r) FROM (SELECT (whole.*)::text COLLATE "C" FROM ONLY %s whole) s (r)', relation)
    INTO rows;
END $$;
