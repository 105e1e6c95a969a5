-- What each name means, in every schema: rows of (name's position, kind of fact, subject, second subject).
-- $1 holds the names in hex UTF-8; $2 their usages: 0 mention, 1 call, 2 write, 3 insert.
-- The empty name stands for code that a statement can run without naming it: casts, operators and domain checks.
-- Stored expressions are read as node trees, since that takes no lock on their tables. OIDs from 16384 are users'.
WITH RECURSIVE asked(n, name, usage) AS (
  SELECT n, convert_from(decode(hex, 'hex'), 'UTF8')::name, usage FROM unnest($1, $2) WITH ORDINALITY a(hex, usage, n)
), relations(n, usage, oid) AS (
  SELECT n, usage, c.oid FROM asked, LATERAL (
    SELECT oid FROM pg_class WHERE relname = name AND relkind IN ('r', 'p', 'v', 'f', 'S') AND relpersistence <> 't' OFFSET 0
  ) c
  UNION
  SELECT n, usage, inhrelid FROM relations, LATERAL (SELECT inhrelid FROM pg_inherits WHERE inhparent = relations.oid OFFSET 0) i
), routines AS (
  SELECT n, p.* FROM asked, LATERAL (
    SELECT p.oid, proname, prokind, provolatile, prosrc, prosqlbody, proargdefaults, lanname
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang
    WHERE proname = name AND (p.oid >= 16384 OR usage = 1) OFFSET 0
  ) p
), triggers AS (
  SELECT n, t.* FROM relations r, LATERAL (
    SELECT tgfoid, tgisinternal, tgconstrrelid, tgqual FROM pg_trigger WHERE tgrelid = r.oid OFFSET 0
  ) t WHERE usage >= 2
), defaults AS (
  SELECT n, d.* FROM relations r, LATERAL (
    SELECT adbin, (
      SELECT array_agg(refobjid) FROM pg_depend
      WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid AND refclassid = 'pg_class'::regclass AND refobjid <> adrelid
    ) AS sequences
    FROM pg_attrdef d JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
    WHERE adrelid = r.oid AND (usage = 3 OR attgenerated <> '') OFFSET 0
  ) d WHERE usage >= 2
), trees(n, usage, tree) AS (
  SELECT DISTINCT n, t.usage, tree FROM relations r, LATERAL (
    SELECT r.usage, concat(ev_action, ev_qual) FROM pg_rewrite WHERE ev_class = r.oid AND (ev_type = '1' OR r.usage >= 2)
    UNION ALL SELECT 0, concat(polqual, polwithcheck) FROM pg_policy WHERE polrelid = r.oid
    UNION ALL SELECT 0, conbin::text FROM pg_constraint WHERE conrelid = r.oid AND r.usage >= 2
    UNION ALL SELECT 0, concat(indexprs, indpred) FROM pg_index WHERE indrelid = r.oid AND r.usage >= 2
    UNION ALL SELECT 0, (SELECT typdefaultbin::text FROM pg_type WHERE oid = atttypid) FROM pg_attribute
      WHERE attrelid = r.oid AND atttypid >= 16384 AND r.usage = 3
  ) t(usage, tree)
  -- A default's nextval is left out where its sequence is known.
  UNION ALL SELECT DISTINCT n, 0, CASE WHEN sequences IS NULL THEN adbin::text ELSE replace(adbin::text, ':funcid 1574 ', '') END FROM defaults
  UNION ALL SELECT n, 0, tgqual::text FROM triggers
  UNION ALL SELECT n, 0, concat(prosqlbody, proargdefaults) FROM routines WHERE oid >= 16384
  UNION ALL SELECT n, 0, conbin::text FROM asked, pg_constraint WHERE name = '' AND contypid >= 16384
), links(n, usage, field, oid) AS (
  SELECT DISTINCT n, CASE WHEN tree ~ ':commandType [2-5]' THEN 3 ELSE usage END, found[1], found[2]::oid
  FROM trees, regexp_matches(tree, ':(funcid|opfuncid|aggfnoid|winfnoid|relid) ([0-9]+)', 'g') found
  UNION SELECT n, 0, 'funcid', tgfoid FROM triggers WHERE NOT tgisinternal
  UNION SELECT n, 2, 'relid', tgconstrrelid FROM triggers WHERE tgisinternal AND tgfoid::regproc::text ~ 'cascade|setnull|setdefault'
  UNION SELECT n, 0, 'funcid', unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn])
    FROM routines JOIN pg_aggregate ON aggfnoid = oid WHERE oid >= 16384 AND prokind = 'a'
  UNION SELECT n, 0, 'funcid', code FROM asked, (
    SELECT castfunc FROM pg_cast WHERE oid >= 16384 UNION ALL SELECT oprcode FROM pg_operator WHERE oid >= 16384
  ) c(code) WHERE name = '' AND (SELECT prolang <> 13 OR provolatile = 'v' FROM pg_proc WHERE oid = code)
), sequences(n, oid) AS (
  SELECT n, unnest(sequences) FROM defaults
  UNION SELECT n, objid FROM relations r, LATERAL (
    SELECT objid FROM pg_depend
    WHERE refclassid = 'pg_class'::regclass AND refobjid = r.oid AND refobjsubid > 0 AND deptype = 'i'
      AND classid = 'pg_class'::regclass OFFSET 0
  ) d WHERE usage = 3
)
SELECT n, CASE relkind WHEN 'f' THEN 'opaque' ELSE 'impure' END, '', ''
  FROM relations r, LATERAL (SELECT relkind FROM pg_class WHERE oid = r.oid OFFSET 0) c WHERE relkind IN ('f', 'S')
UNION SELECT n, 'impure', '', '' FROM trees WHERE tree ~ ':commandType [2-5]|:rowMarks [(]|TABLESAMPLECLAUSE'
UNION SELECT n, 'name', (SELECT relname::text FROM pg_class WHERE oid = l.oid), usage::text FROM links l WHERE field = 'relid'
UNION SELECT n, CASE WHEN l.oid < 16384 THEN 'builtin' ELSE 'name' END, proname::text, CASE WHEN l.oid < 16384 THEN provolatile::text ELSE '1' END
  FROM links l, LATERAL (SELECT proname, provolatile FROM pg_proc WHERE oid = l.oid OFFSET 0) p WHERE field <> 'relid'
UNION SELECT n, 'sequence', quote_ident(relname), relnamespace::regnamespace::text
  FROM sequences s, LATERAL (SELECT relname, relnamespace FROM pg_class WHERE oid = s.oid AND relkind = 'S' OFFSET 0) c
UNION SELECT n, 'impure', '', '' FROM routines WHERE provolatile = 'v' AND (oid < 16384 OR lanname = 'c')
UNION SELECT n, 'folds', '', '' FROM routines WHERE oid >= 16384 AND provolatile = 'i' AND lanname NOT IN ('c', 'internal')
UNION SELECT n, 'partitioned', '', '' FROM relations r WHERE EXISTS (SELECT FROM pg_inherits WHERE inhparent = r.oid OFFSET 0)
UNION SELECT n, 'builtin', prosrc, provolatile::text FROM routines WHERE oid >= 16384 AND lanname = 'internal' AND prokind <> 'a'
UNION SELECT n, 'body', prosrc, '' FROM routines WHERE oid >= 16384 AND lanname NOT IN ('c', 'internal')
-- The name of a setting is easier to read in the text than in the tree.
UNION SELECT n, 'body', pg_get_function_sqlbody(oid), '' FROM routines WHERE prosqlbody::text LIKE '%:funcid 2078 %'
UNION SELECT n, 'body', (SELECT pg_get_viewdef(ev_class) FROM pg_rewrite WHERE ev_class = r.oid AND ev_type = '1' AND ev_action::text LIKE '%:funcid 2078 %'), ''
  FROM relations r
UNION SELECT n, 'opaque', '', '' FROM routines r
  WHERE lanname NOT IN ('sql', 'plpgsql', 'internal', 'c') OR (r.oid >= 16384 AND lanname = 'c' AND provolatile = 'v' AND NOT EXISTS (
    -- These extensions keep nothing in the session.
    SELECT FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
    WHERE classid = 'pg_proc'::regclass AND objid = r.oid AND deptype = 'e'
      AND extname IN ('uuid-ossp', 'pgcrypto', 'postgis', 'vector', 'moddatetime', 'lo', 'pg_stat_statements', 'pg_uuidv7')
  ))
