//! The SQL that scripts are made of, by topic.
//!
//! `{a,b}` is a random choice, `#` a small number, `@` the client's number, and `ROLE_` the start of a role's name.

pub const SCHEMA: &str = "
    CREATE SCHEMA public; CREATE SCHEMA other;
    CREATE TABLE items (id int, label text); INSERT INTO items SELECT n, 'public' FROM generate_series(1, 5) n;
    CREATE TABLE other.items (id int, label text); INSERT INTO other.items VALUES (1, 'other'), (2, 'other');
    CREATE TABLE shifting (a int); INSERT INTO shifting VALUES (1);
    CREATE TABLE log (id serial, n int CHECK (n < 4));
    CREATE TABLE ledger (id bigint GENERATED ALWAYS AS IDENTITY (START 1000), n int);
    CREATE TABLE loaded (n int);
    CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
    CREATE SEQUENCE counter START 500;
    CREATE TABLE owned (tenant text); INSERT INTO owned VALUES ('1'), ('2');
    ALTER TABLE owned ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY by_tenant ON owned USING (tenant = current_setting('app.tenant', true));
    CREATE FUNCTION become(t text) RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', t, false) $$;
    CREATE VIEW becoming AS SELECT become('view');
    CREATE FUNCTION dynamic(code text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE code; END $$;
    CREATE FUNCTION draw() RETURNS bigint STABLE LANGUAGE sql AS $$ SELECT nextval('public.counter') $$;
    CREATE FUNCTION grab(key int) RETURNS bool LANGUAGE sql AS $$ SELECT pg_try_advisory_lock(key) $$;
    CREATE TABLE watched (n int);
    CREATE FUNCTION watch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        SET work_mem = '7MB'; INSERT INTO public.log (n) VALUES (NEW.n); RAISE NOTICE 'watched'; RETURN NEW; END $$;
    CREATE TRIGGER watch BEFORE INSERT ON watched FOR EACH ROW EXECUTE FUNCTION watch();
    GRANT ALL ON SCHEMA public, other TO PUBLIC;
    GRANT ALL ON items, other.items, shifting, log, log_id_seq, owned, loaded, watched, becoming TO PUBLIC;
";

pub const OPTIONS: &[&str] = &[
    "",
    "",
    "-c work_mem=9MB",
    "-c default_transaction_isolation=repeatable\\ read -c client_min_messages=warning",
    "-c app.tenant=2 -c TimeZone=Asia/Tokyo",
    "-c search_path=other,public -c DateStyle=German",
    "-c application_name=startup -c statement_timeout=1h",
];

/// Shows everything that the settings of `TOPICS` can change.
pub const PROBE: &str = "SELECT current_user, coalesce(current_setting('app.tenant', true), ''), \
    current_setting('work_mem'), current_setting('search_path'), current_setting('statement_timeout'), \
    current_setting('transaction_isolation'), current_setting('transaction_read_only'), \
    current_setting('application_name'), '2020-01-02 03:04+00'::timestamptz, '1/2/2020'::text::date";

/// They run while no transaction is open, since they would wait for its locks.
pub const MIGRATIONS: &[&str] = &[
    "ALTER TABLE public.shifting {ADD b text,DROP b}",
    "ALTER TABLE public.shifting ALTER a TYPE {int,bigint}",
    "ALTER TABLE public.{shifting RENAME TO gone,gone RENAME TO shifting}",
];

/// It runs as a migration does, since it gives the client's startup value only once its transaction has ended.
pub const HIDDEN_RESET: &str = "SELECT dynamic('RESET {ALL,work_mem}')";

pub const COMMON: &[&str] = &[
    PROBE,
    PROBE,
    "SELECT * FROM items ORDER BY id",
    "SELECT * FROM {shifting,owned}",
    "SELECT {#,1/0,nonsense,$1::int + 1}",
    "{,;,SELEC}",
];

pub const READS: &[&str] = &[
    PROBE,
    "SELECT * FROM {items ORDER BY id,shifting,owned}",
    "SELECT label FROM items WHERE id {= #,< $1} ORDER BY id",
    "SELECT {a,*} FROM shifting WHERE a < {$1,'9'}",
    "SELECT {6 / (id - #),nonsense,current_user} FROM items ORDER BY id",
    "SELECT id AS a_name_that_is_so_long_that_the_server_cuts_it_short_and_sends_a_notice FROM items ORDER BY 1",
];

pub struct Topic {
    /// Only as many clients use it as can be pinned at once.
    pub pins: bool,
    pub statements: &'static [&'static str],
}

const fn shared(statements: &'static [&'static str]) -> Topic {
    Topic { pins: false, statements }
}

const fn pinning(statements: &'static [&'static str]) -> Topic {
    Topic { pins: true, statements }
}

pub const TOPICS: &[Topic] = &[
    shared(&[
        "BEGIN",
        "{BEGIN,BEGIN READ ONLY,START TRANSACTION ISOLATION LEVEL REPEATABLE READ}",
        "COMMIT",
        "{COMMIT,ROLLBACK}{,,, AND CHAIN}",
        "{SAVEPOINT,SAVEPOINT,RELEASE,ROLLBACK TO} s",
        "SET TRANSACTION {ISOLATION LEVEL REPEATABLE READ,READ ONLY}",
        "INSERT INTO late VALUES (@), (@)",
    ]),
    shared(&[
        "SET {,,LOCAL }work_mem {= '#MB',= '#MB',TO DEFAULT,= 'wrong'}",
        "SET {,,LOCAL }app.tenant = '#'",
        "SET {application_name = 'app#',statement_timeout = '#h'}",
        "SELECT set_config('{app.tenant,work_mem}', '#00', {true,false,false})",
        "RESET {ALL,work_mem,app.tenant,application_name,statement_timeout}",
        "SET SESSION CHARACTERISTICS AS TRANSACTION {READ ONLY,READ WRITE,ISOLATION LEVEL REPEATABLE READ}",
        "DISCARD {ALL,ALL,PLANS,SEQUENCES,TEMP}",
    ]),
    shared(&[
        "SET {,,LOCAL }search_path = {other,public}, public",
        "SET {,,LOCAL }TIME ZONE '{UTC,Europe/Paris}'",
        "SET DateStyle = {ISO,SQL,DMY,MDY}",
        "SET {,,LOCAL }ROLE {ROLE_a,ROLE_b,NONE}",
        "SET {,,LOCAL }SESSION AUTHORIZATION {ROLE_a,DEFAULT}",
        "RESET {ALL,ROLE,search_path,TimeZone,DateStyle,SESSION AUTHORIZATION}",
        "SET standard_conforming_strings = {on,off}",
        "SELECT 'a\\tb', 'é'",
    ]),
    shared(&[
        "PREPARE {a,b} AS SELECT {#,* FROM items ORDER BY id,become('prepared')}",
        "PREPARE {a,b} AS INSERT INTO log (n) VALUES (1)",
        "EXECUTE {a,b}",
        "EXECUTE {a,b}",
        "DEALLOCATE {a,b,ALL}",
    ]),
    shared(&[
        "INSERT INTO {log,ledger} (n) VALUES (#)",
        "INSERT INTO log (n) SELECT 1 WHERE {true,false} RETURNING id",
        "SELECT {nextval('counter'),draw()}",
        "SELECT lastval()",
        "INSERT INTO log (n) VALUES (1); SELECT lastval()",
        "SELECT currval('{log_id_seq,counter,ledger_id_seq}')",
    ]),
    shared(&[
        "SELECT {become('#'),* FROM becoming}",
        "INSERT INTO watched VALUES (#)",
        "SELECT dynamic('{SET work_mem = #000,SET ROLE ROLE_a,SELECT 1}')",
        "DO $$ BEGIN {SET app.tenant = 'do',SET TIME ZONE 'Asia/Dubai',RAISE NOTICE 'n'}; END $$",
    ]),
    shared(&[
        "LISTEN {x,y}",
        "LISTEN {x,y}",
        "UNLISTEN {x,y,*}",
        "NOTIFY {x,y}, '#'",
        "SELECT pg_notify('{x,y}', 'from @')",
    ]),
    shared(&[
        "CREATE TABLE public.own@ AS SELECT {1,'text'} AS v",
        "DROP TABLE public.own@",
        "SELECT * FROM public.own@",
        "COPY (SELECT * FROM items ORDER BY id) TO STDOUT",
        "SELECT count(*) FROM loaded",
    ]),
    pinning(&["SET NAMES '{LATIN1,UTF8}'", "SELECT 'é', length('é')", "{LISTEN,UNLISTEN,NOTIFY} x"]),
    pinning(&[
        "CREATE TEMP TABLE scratch {,,ON COMMIT DROP }AS SELECT @ AS n",
        // PostgreSQL does not always notice that a prepared statement's table is now hidden.
        "DO $$ BEGIN CREATE TEMP TABLE items AS SELECT @ AS id, 'temporary' AS label; DISCARD PLANS; END $$",
        "SELECT * FROM scratch",
        "{DROP TABLE scratch,DISCARD TEMP}",
        "SELECT dynamic('CREATE TEMP TABLE scratch (n int)')",
    ]),
    pinning(&[
        "SELECT {pg_try_advisory_lock,grab,pg_advisory_unlock,pg_try_advisory_xact_lock}({1,2})",
        "SELECT pg_advisory_unlock_all()",
        "DECLARE c CURSOR {,WITH HOLD ,WITH HOLD }FOR SELECT generate_series(1, 9)",
        "FETCH 2 FROM c",
        "CLOSE {c,ALL}",
    ]),
];
