-- What each permutation of an isolation spec calls. Without the extension it all stays on main.
CREATE SEQUENCE replay.permutation;
CREATE TABLE replay.merges (permutation bigint, problem text);

CREATE FUNCTION replay.branching() RETURNS boolean RETURN EXISTS (SELECT FROM pg_extension WHERE extname = 'ramal');

CREATE FUNCTION replay.tables() RETURNS text RETURN (
    SELECT string_agg(relname || ': ' || replay.rows_of(oid), E'\n' ORDER BY oid)
    FROM pg_class WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace);

-- A branch changes no row of a table without a key, so such a table gets one, on both sides.
CREATE PROCEDURE replay.add_keys() LANGUAGE plpgsql AS $$
DECLARE
    root regclass;
    member regclass;
BEGIN
    FOR root IN
        SELECT oid FROM pg_class c
        WHERE relkind IN ('r', 'p') AND relnamespace = 'public'::regnamespace
          AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)
          AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
        ORDER BY oid
    LOOP
        EXECUTE format('ALTER TABLE %s ADD added_key serial', root);
        FOR member IN
            WITH RECURSIVE tree (oid) AS (SELECT root::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = oid)
            SELECT oid FROM tree JOIN pg_class USING (oid) WHERE relkind = 'r'
        LOOP
            EXECUTE format('CREATE UNIQUE INDEX ON %s (added_key)', member);
        END LOOP;
    END LOOP;
END $$;

CREATE PROCEDURE replay.start() LANGUAGE plpgsql AS $$
BEGIN
    PERFORM nextval('replay.permutation');
    CALL replay.add_keys();
    IF replay.branching() THEN
        PERFORM ramal_begin('b', enter => false);
    END IF;
END $$;

CREATE PROCEDURE replay.enter(branch text) LANGUAGE plpgsql AS $$
BEGIN
    IF replay.branching() THEN
        PERFORM ramal_checkout(branch);
    END IF;
END $$;

-- However the sessions were interleaved, the merge must give main what the branch shows.
CREATE PROCEDURE replay.finish() LANGUAGE plpgsql AS $$
DECLARE
    shown text;
    problem text;
BEGIN
    IF NOT replay.branching() THEN
        RETURN;
    END IF;
    PERFORM ramal_checkout('b');
    shown := replay.tables();
    PERFORM ramal_checkout('main');
    BEGIN
        PERFORM ramal_merge('b');
        IF replay.tables() IS DISTINCT FROM shown THEN
            problem := format(E'the branch had\n%s\nand main has\n%s', shown, replay.tables());
        END IF;
    EXCEPTION WHEN OTHERS THEN
        problem := SQLERRM;
        PERFORM ramal_discard('b');
    END;
    INSERT INTO replay.merges VALUES (currval('replay.permutation'), problem);
END $$;
