-- The column $2 of the relation $1 is now $3, and so it is in the tables that inherit from it or are of its type.
WITH RECURSIVE renamed (relation) AS (
    SELECT oid FROM pg_class WHERE oid = $1 OR reloftype = (SELECT nullif(reltype, 0) FROM pg_class WHERE oid = $1)
    UNION
    SELECT inhrelid FROM renamed JOIN pg_inherits ON inhparent = relation
)
UPDATE ramal.mirror_mappings
SET skip = array_replace(skip, $2::name, $3::name),
    -- A column that was not allowed does not become so by taking the name of one that was dropped.
    columns = array_replace(array_remove(columns, $3::name), $2::name, $3::name),
    tenant_column = CASE tenant_column WHEN $2::name THEN $3::name ELSE tenant_column END
WHERE relation IN (SELECT relation FROM renamed)
    AND ($2::name = ANY (skip || columns || tenant_column) OR $3::name = ANY (columns))
