-- Runs against schema.sql. Its output, errors included, depends only on the variable `client`.
\d customers
\d+ sales.orders
\dt sales.*
\sf trim_name

SELECT 'Etc/GMT-' || :client + 1 AS zone \gset
SET TIME ZONE :'zone';
SET datestyle = 'German';
SET search_path = sales, public;
SELECT placed FROM orders WHERE id = 1;
BEGIN;
SET datestyle = 'SQL';
SELECT 1 / 0;
SELECT 'ignored';
COMMIT;
SHOW datestyle;
SET work_mem = 'plenty';
SELECT misspelt FROM customers;

PREPARE lookup (int) AS SELECT name, :client AS client FROM customers WHERE id = $1;
EXECUTE lookup(:client + 1);
PREPARE lookup AS SELECT 1;
EXECUTE lookup('x');
DEALLOCATE lookup;
EXECUTE lookup(1);
SELECT id, name FROM customers \gdesc
SELECT 1 AS first \; SELECT :client AS second;
DO $$BEGIN RAISE NOTICE 'from a block'; PERFORM set_config('app.mark', 'set in a block', false); END$$;
SHOW app.mark;

CREATE TEMP TABLE scratch (id serial, note text);
COPY scratch (note) FROM STDIN;
one
two
\.
\set ON_ERROR_ROLLBACK on
BEGIN;
INSERT INTO scratch VALUES ('x');
INSERT INTO scratch (note) VALUES (:client);
COMMIT;
SELECT lastval(), currval('scratch_id_seq');
\copy scratch TO stdout CSV
DISCARD ALL;
SELECT * FROM scratch;
SELECT lastval();
SHOW timezone;

\set FETCH_COUNT 4
SELECT id, name FROM customers ORDER BY id LIMIT 10;
\unset FETCH_COUNT
SET ROLE tenant;
SELECT count(*) FROM sales.orders;
SELECT current_user, session_user, current_setting('application_name');
\encoding LATIN1
SHOW client_encoding;
\connect
SELECT current_user;
\echo finished as client :client
