-- One line for each object of the extension and for each of its parts.
WITH member AS (
    SELECT classid, objid FROM pg_depend
    WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'ramal')
),
relation AS (SELECT c.* FROM pg_class c JOIN member ON classid = c.tableoid AND objid = c.oid)
SELECT concat_ws(' ', pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name)) FROM member
UNION ALL
SELECT concat_ws(' ', pg_get_functiondef(p.oid), proacl) FROM pg_proc p JOIN member ON classid = p.tableoid AND objid = p.oid
WHERE prokind <> 'a'
UNION ALL
SELECT concat_ws(' ', relname, relacl, reloptions, relreplident, relrowsecurity, pg_get_viewdef(oid)) FROM relation
UNION ALL
SELECT concat_ws(' ', relname, rank() OVER (PARTITION BY relname ORDER BY attnum), attname, format_type(atttypid, atttypmod),
                 attnotnull, attstorage, pg_get_expr(adbin, adrelid))
FROM relation r JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
UNION ALL
SELECT pg_get_indexdef(indexrelid) FROM pg_index JOIN relation ON oid = indrelid
UNION ALL
SELECT concat_ws(' ', conname, pg_get_constraintdef(c.oid)) FROM pg_constraint c JOIN relation r ON r.oid = conrelid
UNION ALL
SELECT pg_get_triggerdef(t.oid) FROM pg_trigger t JOIN relation r ON r.oid = tgrelid WHERE NOT tgisinternal
UNION ALL
SELECT concat_ws(' ', 'dumped', unnest(extconfig)::regclass, unnest(extcondition)) FROM pg_extension WHERE extname = 'ramal'
