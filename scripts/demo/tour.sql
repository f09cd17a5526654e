-- The tour of `make demo`. psql echoes each statement, with the story in between.
\set QUIET on
\set ON_ERROR_STOP on
\set SHOW_CONTEXT never
\pset footer off
\pset pager off
\ir workshop.sql
\set bikes 'MATCH (b:bike)-[:USES]->(p:part)-[:SUPPLIER]->(s:supplier)\n    RETURN b.name AS bike, sum(p.cost) AS cost, collect(DISTINCT s.name) AS suppliers ORDER BY bike'
\set ECHO queries

\echo '\n== 1. A bicycle workshop has four ordinary tables. Mirror them into a graph.\n'
CREATE EXTENSION ramal;
SELECT relation, label, kind FROM ramal_mirror_schema('public');
SELECT ramal_wait();

\echo '== 2. What does each bike cost, and whom does it depend on?\n'
SELECT * FROM ramal_cypher(:'bikes');

\echo '== 3. Norte may close. What if Sur supplied its parts, at 10% more? Try it in a branch.\n'
SELECT ramal_begin('without_norte');
UPDATE part SET supplier_id = 2, cost = cost * 1.1 WHERE supplier_id = 1;
DELETE FROM supplier WHERE name = 'Norte';
SELECT * FROM ramal_show('without_norte');

\echo '== 4. In the branch, the graph answers as it would after a merge.\n'
SELECT * FROM ramal_cypher(:'bikes');

\echo '== 5. Everyone else is on main, where nothing has happened. Someone sells a set of brakes.\n'
SELECT ramal_checkout('main');
UPDATE part SET in_stock = in_stock - 1 WHERE name = 'disc brakes' RETURNING *;

\echo '== 6. The plan rests on a row that has since changed, so its merge is refused.\n'
\set ON_ERROR_STOP off
SELECT * FROM ramal_merge('without_norte');
\set ON_ERROR_STOP on

\echo '\n== 7. The two changed different columns. Rebase on main as it is now, and the merge lands.\n'
SELECT ramal_rebase('without_norte');
SELECT branch, status, changed FROM ramal_merge('without_norte');
SELECT * FROM part WHERE name = 'disc brakes';

\echo '== 8. Main has both changes, and the graph has followed.\n'
SELECT * FROM ramal_cypher(:'bikes');
