"""psycopg 3."""

import threading
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg import Connection, errors
from psycopg_pool import ConnectionPool

from harness.database import CLIENTS, Database, concurrently
from harness.waiting import PATIENCE, wait_until


@pytest.fixture(autouse=True)
def items(direct: Database) -> None:
    direct.execute("CREATE TABLE items (id serial PRIMARY KEY, client int, n int CHECK (n >= 0), note text)")


def one(connection: Connection, query: str, *parameters: object) -> object:
    return connection.execute(query, parameters or None).fetchone()[0]


@pytest.mark.parametrize("autocommit", [False, True])
def test_automatically_prepared_statements_stay_with_their_client(db: Database, autocommit: bool) -> None:
    def work(connection: Connection, client: int) -> None:
        # Every client gives the same names to different texts.
        for n in range(30):
            assert one(connection, f"SELECT {client} * 1000 + %s", n) == client * 1000 + n
            assert one(connection, "INSERT INTO items (client, n) VALUES (%s, %s) RETURNING n", client, n) == n
            # A rollback makes psycopg deallocate everything.
            connection.rollback() if n == 14 else connection.commit()

    db.with_each_client(work, autocommit)
    assert db.value("SELECT count(*) FROM items") == CLIENTS * (30 if autocommit else 29)


def test_the_driver_evicts_prepared_statements_past_its_limit(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        for n in [*range(connection.prepared_max + 20), *range(20)]:
            assert connection.execute(f"SELECT {n} + %s", [client], prepare=True).fetchone() == (n + client,)

    db.with_each_client(work, autocommit=True)


def test_a_prepared_statement_whose_columns_changed_fails_as_in_postgresql(db: Database) -> None:
    with db.connect(autocommit=True) as old, db.connect(autocommit=True) as new:
        for _ in range(10):
            assert len(old.execute("SELECT * FROM items").description) == 4
        db.execute("ALTER TABLE items ADD extra int")
        for _ in range(10):
            assert len(new.execute("SELECT * FROM items").description) == 5
        with pytest.raises(errors.FeatureNotSupported, match="cached plan must not change result type"):
            old.execute("SELECT * FROM items")


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_pipeline_answers_in_order_and_an_error_undoes_its_batch(db: Database, autocommit: bool) -> None:
    insert = "INSERT INTO items (client, n) VALUES (%s, %s) RETURNING client, n"

    def work(connection: Connection, client: int) -> None:
        for _ in range(3):
            with connection.pipeline():
                cursors = [connection.execute(insert, [client, n]) for n in range(20)]
            assert [cursor.fetchone() for cursor in cursors] == [(client, n) for n in range(20)]
            connection.commit()
            with pytest.raises(errors.CheckViolation):
                connection.cursor().executemany(insert, [(client, 99), (client, -1)])
            connection.rollback()

    db.with_each_client(work, autocommit)
    assert db.rows("SELECT count(*), max(n) FROM items") == [(CLIENTS * 60, 19)]


def test_session_state_changes_in_the_middle_of_a_pipeline(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        for n in range(8):
            with connection.pipeline():
                connection.execute("SELECT set_config('app.mark', %s, false)", [f"{client}-{n}"])
                inserted = connection.execute("INSERT INTO items (client) VALUES (%s) RETURNING id", [client])
                connection.execute(f"SET statement_timeout = '{client + 2}min'")
                inside = connection.execute(state)
            expected = (f"{client}-{n}", f"{client + 2}min", inserted.fetchone()[0])
            assert inside.fetchone() == expected
            with pytest.raises(errors.DivisionByZero), connection.pipeline():
                connection.execute("SET statement_timeout = '1h'")
                connection.execute("SELECT 1 / %s", [0])
            assert connection.execute(state).fetchone() == expected

    state = "SELECT current_setting('app.mark'), current_setting('statement_timeout'), lastval()"
    db.with_each_client(work, autocommit=True)


@pytest.mark.parametrize("form", ["text", "binary"])
def test_copy_round_trips_and_a_failed_copy_leaves_nothing(db: Database, form: str) -> None:
    def work(connection: Connection, client: int) -> None:
        def load(rows: list[tuple]) -> None:
            with connection.cursor().copy(f"COPY items (client, n, note) FROM STDIN (FORMAT {form})") as copy:
                copy.set_types(["int4", "int4", "text"])
                for row in rows:
                    copy.write_row(row)

        rows = [(client, n, "tab\t, line\n, é " * 10) for n in range(1000)]
        with pytest.raises(errors.CheckViolation):
            load([(client, -1, ""), *rows])
        with pytest.raises(KeyError), connection.cursor().copy("COPY items (client) FROM STDIN") as copy:
            copy.write_row([client])
            raise KeyError
        load(rows)
        query = f"SELECT client, n, note FROM items WHERE client = {client} ORDER BY n"
        with connection.cursor().copy(f"COPY ({query}) TO STDOUT (FORMAT {form})") as copy:
            copy.set_types(["int4", "int4", "text"])
            assert list(copy.rows()) == rows

    db.with_each_client(work, autocommit=True)


@pytest.mark.parametrize("withhold", [False, True])
def test_server_cursors_of_one_name_give_each_client_its_own_rows(db: Database, withhold: bool) -> None:
    def work(connection: Connection, client: int) -> None:
        for _ in range(3):
            with connection.cursor("page", withhold=withhold) as cursor:
                cursor.execute("SELECT %s::int, n FROM generate_series(0, 499) n", [client])
                assert cursor.fetchmany(2) == [(client, 0), (client, 1)]
                if withhold:
                    connection.commit()
                assert list(cursor) == [(client, n) for n in range(2, 500)]
            connection.commit()

    db.with_each_client(work)


def test_large_parameters_and_results_arrive_whole(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        blob = bytes([client, 0, 255]) * 700_000
        assert connection.execute("SELECT %b::bytea", [blob], binary=True).fetchone()[0] == blob
        assert sum(n for (n,) in connection.cursor().stream("SELECT generate_series(1, 2000)")) == 2000 * 2001 // 2

    db.with_each_client(work, autocommit=True)


def test_row_security_follows_the_role_and_tenant_of_each_client(db: Database) -> None:
    db.execute(f"""
        INSERT INTO items (client) SELECT generate_series(0, {CLIENTS - 1});
        GRANT SELECT ON items TO tenant;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON items USING (client = current_setting('app.tenant')::int)
    """)

    def work(connection: Connection, client: int) -> None:
        is_tenant = client % 3 > 0
        if is_tenant:
            connection.execute("SET ROLE tenant")
        for n in range(15):
            tenant = (client + n) % CLIENTS
            connection.execute("SELECT set_config('app.tenant', %s, false)", [str(tenant)])
            with connection.transaction(force_rollback=True):
                connection.execute("SET app.tenant = -1")
            seen = one(connection, "SELECT array_agg(client ORDER BY client) FROM items")
            assert seen == ([tenant] if is_tenant else list(range(CLIENTS)))

    db.with_each_client(work, autocommit=True)


def test_one_text_reads_each_clients_own_schema(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        value = client if client % 2 else f"client {client}"
        connection.execute(f"CREATE SCHEMA s{client}")
        connection.execute(f"SET search_path = s{client}")
        connection.execute(f"CREATE TABLE mine AS SELECT {value!r} AS value")
        for _ in range(20):
            assert one(connection, "SELECT value FROM mine") == value

    db.with_each_client(work, autocommit=True)


def test_the_driver_is_told_of_its_own_time_zone_and_encoding(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        connection.execute(f"SET TIME ZONE 'Etc/GMT-{client + 1}'")
        connection.execute(f"SET client_encoding = {['LATIN1', 'UTF8', 'WIN1252'][client % 3]}")
        noon = datetime(2020, 1, 1, 12, tzinfo=UTC)
        for _ in range(10):
            row = connection.execute("SELECT %s, 'é' || %s, length('é')", [noon, "ü"]).fetchone()
            assert row == (noon, "éü", 1)
            assert row[0].utcoffset() == timedelta(hours=client + 1)

    db.with_each_client(work, autocommit=True)


def test_temporary_tables_are_private(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        for _ in range(3):
            connection.execute("CREATE TEMP TABLE scratch (client int)")
            for _ in range(7):
                connection.execute("INSERT INTO scratch VALUES (%s)", [client])
            assert one(connection, "SELECT array_agg(client) FROM scratch") == [client] * 7
            connection.execute("DROP TABLE scratch")

    db.with_each_client(work, autocommit=True)


@pytest.mark.parametrize("lock", ["SELECT pg_advisory_lock(%s)", "SELECT take(%s)", "CALL take_and_commit(%s)"])
def test_a_session_advisory_lock_excludes_other_clients(db: Database, lock: str) -> None:
    db.execute("""
        INSERT INTO items (n) VALUES (0);
        CREATE FUNCTION take(key int) RETURNS void LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_lock(key); END';
        CREATE PROCEDURE take_and_commit(key int) LANGUAGE plpgsql AS 'BEGIN PERFORM take(key); COMMIT; END'
    """)

    def work(connection: Connection, _: int) -> None:
        for _ in range(10):
            connection.execute(lock, [7])
            connection.execute("UPDATE items SET n = %s", [one(connection, "SELECT n FROM items") + 1])
            assert one(connection, "SELECT pg_advisory_unlock(%s)", 7) is True

    db.with_each_client(work, autocommit=True)
    assert db.value("SELECT n FROM items") == CLIENTS * 10


def test_an_insert_of_no_rows_keeps_the_clients_sequence_values(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        for _ in range(8):
            own = one(connection, "INSERT INTO items (client) VALUES (%s) RETURNING id", client)
            connection.execute("INSERT INTO items (id) VALUES (%s) ON CONFLICT DO NOTHING", [own])
            connection.execute("INSERT INTO items (client) SELECT 1 WHERE false")
            assert one(connection, "SELECT currval(pg_get_serial_sequence(%s, %s))", "items", "id") == own
            assert one(connection, "SELECT id FROM items WHERE id = lastval()") == own

    db.with_each_client(work, autocommit=True)


def test_two_phase_commit(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        for n in range(4):
            connection.tpc_begin(f"{client}-{n}")
            connection.execute("INSERT INTO items (client, n) VALUES (%s, %s)", [client, n])
            connection.tpc_prepare()
            connection.tpc_commit() if n % 2 else connection.tpc_rollback()

    db.with_each_client(work)
    assert db.rows("SELECT n, count(*) FROM items GROUP BY n ORDER BY n") == [(1, CLIENTS), (3, CLIENTS)]


@pytest.mark.parametrize("by", ["protocol", "sql"])
def test_a_cancel_stops_the_statement_and_keeps_the_connection(db: Database, direct: Database, by: str) -> None:
    def cancel_once_running() -> None:
        sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        wait_until(lambda: direct.value(sleepers), "the statement runs")
        if by == "protocol":
            connection.cancel_safe()
        else:
            other.execute("SELECT pg_cancel_backend(%s)", [pid])

    with db.connect(autocommit=True) as connection, db.connect() as other:
        pid = one(connection, "SELECT pg_backend_pid()")
        canceller = threading.Thread(target=cancel_once_running)
        canceller.start()
        with pytest.raises(errors.QueryCanceled):
            connection.execute("SELECT pg_sleep(%s)", [PATIENCE])
        canceller.join()
        assert one(connection, "SELECT 2") == 2


def test_listeners_hear_their_own_channel_only(db: Database) -> None:
    def work(connection: Connection, client: int) -> None:
        connection.execute(f"LISTEN channel{client}")
        connection.commit()
        listening.wait(PATIENCE)
        for payload, end in [("undone", connection.rollback), (str(client), connection.commit)]:
            connection.execute("SELECT pg_notify(%s, %s)", [f"channel{(client + 1) % CLIENTS}", payload])
            end()
        heard = [(note.channel, note.payload) for note in connection.notifies(timeout=PATIENCE, stop_after=1)]
        assert heard == [(f"channel{client}", str((client - 1) % CLIENTS))]

    listening = threading.Barrier(CLIENTS)
    db.with_each_client(work)


def test_a_listener_can_tell_its_own_notifications_by_pid(db: Database) -> None:
    # The way that PostgreSQL's manual gives, under NOTIFY.
    with db.connect(autocommit=True) as connection:
        connection.execute("LISTEN changes")
        connection.execute("NOTIFY changes")
        [note] = connection.notifies(timeout=PATIENCE, stop_after=1)
        assert note.pid == connection.info.backend_pid


def test_the_drivers_pool_checks_and_reuses_connections(db: Database) -> None:
    def work(client: int) -> None:
        for n in range(15):
            with pool.connection() as connection:
                connection.execute("INSERT INTO items (client, n) VALUES (%s, %s)", [client, n])
                with connection.transaction():
                    connection.execute("DELETE FROM items WHERE client = %s", [client])
                    raise psycopg.Rollback

    with ConnectionPool(db.url(), min_size=CLIENTS, check=ConnectionPool.check_connection) as pool:
        pool.wait(PATIENCE)
        concurrently(work)
        assert pool.get_stats()["connections_num"] == CLIENTS
    assert db.value("SELECT count(*) FROM items") == CLIENTS * 15
