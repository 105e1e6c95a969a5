"""asyncpg."""

import asyncio
from collections.abc import Awaitable, Callable

import asyncpg
import pytest
from asyncpg import Connection, Pool

from harness.database import CLIENTS, Database
from harness.waiting import PATIENCE


@pytest.fixture(autouse=True)
def items(direct: Database) -> None:
    direct.execute("CREATE TABLE items (id serial PRIMARY KEY, client int, n int CHECK (n >= 0))")


def with_pool(db: Database, work: Callable[[Pool, int], Awaitable[None]]) -> None:
    async def main() -> None:
        pool = asyncpg.create_pool(db.url(), min_size=CLIENTS, max_size=CLIENTS)
        async with pool, asyncio.TaskGroup() as tasks:
            for client in range(CLIENTS):
                tasks.create_task(work(pool, client))

    asyncio.run(main())


def with_each_client(db: Database, work: Callable[[Connection, int], Awaitable[None]]) -> None:
    everyone = asyncio.Barrier(CLIENTS)

    async def hold(pool: Pool, client: int) -> None:
        async with pool.acquire() as connection:
            await work(connection, client)
            await everyone.wait()

    with_pool(db, hold)


def test_the_pools_reset_clears_settings_and_locks(db: Database) -> None:
    async def work(pool: Pool, client: int) -> None:
        for n in range(15):
            async with pool.acquire() as connection:
                assert await connection.fetchval("SHOW work_mem") == "4MB"
                await connection.execute(f"SET work_mem = '{client + 5}MB'")
                if n % 5 == 0:
                    assert await connection.fetchval("SELECT pg_try_advisory_lock($1)", client)
                await connection.execute("INSERT INTO items (client, n) VALUES ($1, $2)", client, n)
                assert await connection.fetchval("SHOW work_mem") == f"{client + 5}MB"
            assert await pool.fetchval("SELECT count(*) FROM items WHERE client = $1", client) == n + 1

    with_pool(db, work)


def test_prepared_statements_outlive_transactions_and_errors(db: Database) -> None:
    async def work(connection: Connection, client: int) -> None:
        insert = await connection.prepare(f"INSERT INTO items (client, n) VALUES ({client}, $1) RETURNING client, n")
        assert [parameter.name for parameter in insert.get_parameters()] == ["int4"]
        for n in range(10):
            assert tuple(await insert.fetchrow(n)) == (client, n)
            async with connection.transaction(isolation="repeatable_read"):
                assert tuple(await insert.fetchrow(n)) == (client, n)
                with pytest.raises(asyncpg.CheckViolationError):
                    async with connection.transaction():
                        await insert.fetchrow(-1)
                assert await connection.fetchval("SHOW transaction_isolation") == "repeatable read"
        with pytest.raises(asyncpg.UndefinedTableError):
            await connection.prepare("SELECT * FROM missing")

    with_each_client(db, work)
    assert db.value("SELECT count(*) FROM items") == CLIENTS * 20


def test_the_statement_cache_overflows(db: Database) -> None:
    async def work(connection: Connection, client: int) -> None:
        for n in [*range(120), *range(10)]:
            assert await connection.fetchval(f"SELECT {n} + $1", client) == n + client

    with_each_client(db, work)


def test_cached_statements_recover_from_a_migration(db: Database) -> None:
    db.execute("INSERT INTO items (client, n) VALUES (1, 2)")
    everyone = asyncio.Barrier(CLIENTS)

    async def work(connection: Connection, client: int) -> None:
        assert tuple(await connection.fetchrow("SELECT * FROM items")) == (1, 1, 2)
        await everyone.wait()
        if client == 0:
            db.execute("ALTER TABLE items ALTER n TYPE numeric, ADD note text DEFAULT 'new'")
        await everyone.wait()
        for _ in range(5):
            assert tuple(await connection.fetchrow("SELECT * FROM items")) == (1, 1, 2, "new")

    with_each_client(db, work)


def test_a_busy_pool_does_not_repeat_a_description_that_proved_stale(db: Database, direct: Database) -> None:
    db.execute("INSERT INTO items (client, n) VALUES (1, 2)")
    finished = asyncio.Event()

    async def work(connection: Connection, client: int) -> None:
        if client > 0:
            while not finished.is_set():
                await connection.execute("SELECT pg_sleep(0.01)")
            return
        for columns in range(3, 9):
            # The driver prepares again after one stale-plan error, but not after a second.
            assert len(await connection.fetchrow("SELECT * FROM items")) == columns
            await asyncio.to_thread(direct.execute, f"ALTER TABLE items ADD extra{columns} int")
        finished.set()

    with_each_client(db, work)


def test_custom_types_are_introspected(db: Database) -> None:
    db.execute("CREATE TYPE mood AS ENUM ('calm', 'busy'); CREATE TYPE pair AS (n int, moods mood[])")

    async def work(connection: Connection, client: int) -> None:
        # The driver turns JIT off around its look at the catalog.
        jit = await connection.fetchval("SHOW jit")
        pair = await connection.fetchval("SELECT $1::pair", (client, ["busy", "calm"]))
        assert dict(pair) == {"n": client, "moods": ["busy", "calm"]}
        assert await connection.fetchval("SHOW jit") == jit

    with_each_client(db, work)


def test_bulk_loads_are_atomic_and_cursors_read_them_back(db: Database) -> None:
    async def work(connection: Connection, client: int) -> None:
        insert, rows = "INSERT INTO items (client, n) VALUES ($1, $2)", [(client, n) for n in range(1000)]
        with pytest.raises(asyncpg.CheckViolationError):
            await connection.executemany(insert, [*rows, (client, -1)])
        await connection.executemany(insert, rows[:500])
        await connection.copy_records_to_table("items", records=rows[500:], columns=["client", "n"])
        async with connection.transaction():
            cursor = connection.cursor("SELECT client, n FROM items WHERE client = $1 ORDER BY n", client)
            assert [tuple(row) async for row in cursor] == rows

    with_each_client(db, work)


def test_a_timeout_cancels_only_its_own_statement(db: Database) -> None:
    async def work(connection: Connection, client: int) -> None:
        for _ in range(3):
            if client % 2:
                with pytest.raises(TimeoutError):
                    await connection.execute("SELECT pg_sleep($1)", PATIENCE, timeout=0.1)
            assert await connection.fetchval("SELECT $1::int FROM pg_sleep(0.02)", client) == client

    with_each_client(db, work)


def test_every_listener_hears_every_notification_in_one_order(db: Database) -> None:
    everyone, orders = asyncio.Barrier(CLIENTS), set()

    async def work(connection: Connection, client: int) -> None:
        heard = asyncio.Queue()

        def hear(_connection: Connection, _pid: int, _channel: str, payload: str) -> None:
            heard.put_nowait(payload)

        await connection.add_listener("Some Events", hear)
        await everyone.wait()
        for n in range(5):
            await connection.execute("SELECT pg_notify('Some Events', $1)", f"{client}:{n}")
        orders.add(tuple([await asyncio.wait_for(heard.get(), PATIENCE) for _ in range(CLIENTS * 5)]))
        await connection.remove_listener("Some Events", hear)

    with_each_client(db, work)
    [order] = orders
    assert set(order) == {f"{client}:{n}" for client in range(CLIENTS) for n in range(5)}
