-- For the foreign key $1: the parent's columns, the child's owner, a query for one parent's children, and their columns.
SELECT
    array_agg(parent.attname::text ORDER BY place),
    child.relowner,
    format(
        'SELECT tableoid, ctid FROM %s %s WHERE %s',
        CASE child.relkind WHEN 'p' THEN '' ELSE 'ONLY' END,
        child.oid::regclass,
        string_agg(format('$%s OPERATOR(%s.%s) %I', place, o.oprnamespace::regnamespace, o.oprname, own.attname), ' AND ')
    ),
    array_agg(own.attname::text)
FROM pg_constraint k
JOIN pg_class child ON child.oid = k.conrelid
CROSS JOIN unnest(k.confkey, k.conkey, k.conpfeqop) WITH ORDINALITY AS pair (parent_number, own_number, operator, place)
JOIN pg_attribute parent ON (parent.attrelid, parent.attnum) = (k.confrelid, parent_number)
JOIN pg_attribute own ON (own.attrelid, own.attnum) = (k.conrelid, own_number)
JOIN pg_operator o ON o.oid = pair.operator
WHERE k.oid = $1
GROUP BY child.oid, child.relowner, child.relkind
