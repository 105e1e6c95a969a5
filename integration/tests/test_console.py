"""The console, through real drivers and Debian's exporter for PgBouncer."""

import asyncio
import socket
import subprocess
import urllib.request
from decimal import Decimal

import asyncpg
import psycopg
import pytest

from harness.database import Database
from harness.pooler import POOL_SIZE, Pooler
from harness.postgres import USER
from harness.programs import JAVA
from harness.waiting import PATIENCE, wait_until


@pytest.fixture
def pooler_settings() -> str:
    return f"admin: {{users: [{USER}]}}"


@pytest.fixture
def console(pooler: Pooler, db: Database) -> Database:
    db.execute("SELECT repeat('x', 1000000), txid_current()")
    return Database("pgbouncer", pooler.port)


def test_psql(console: Database, db: Database) -> None:
    script = f"PAUSE {db.name};\nSHOW DATABASES \\g (format=csv)\nRESUME {db.name};\n"
    lines = console.run("psql", "-X", "-v", "ON_ERROR_STOP=1", stdin=script).splitlines()
    assert (lines[0], lines[-1]) == ("PAUSE", "RESUME")
    row = dict(zip(lines[1].split(","), lines[2].split(","), strict=True))
    assert (row["name"], row["paused"], row["current_connections"]) == (db.name, "1", "0")


def test_psycopg_reads_the_same_in_text_and_in_binary(console: Database) -> None:
    # Not in autocommit, so it sends BEGIN and COMMIT.
    with console.connect() as connection:
        for topic in ("STATS_TOTALS", "DATABASES", "SHAPES"):
            text = connection.execute(f"SHOW {topic}").fetchall()
            assert text and text == connection.execute(f"SHOW {topic}", binary=True, prepare=True).fetchall()
        with pytest.raises(psycopg.errors.SyntaxError, match="no command VACUUM"):
            connection.execute("VACUUM")


def test_asyncpg_with_a_pool(console: Database, db: Database) -> None:
    async def read() -> asyncpg.Record:
        async with asyncpg.create_pool(console.url(), min_size=1, max_size=1) as pool:
            await pool.execute("SET pool.size = 9")
            assert (await pool.fetchrow("SHOW DATABASES"))["pool_size"] == 9
            return await pool.fetchrow("SHOW STATS")

    stats = asyncio.run(read())
    assert (stats["database"], stats["total_xact_count"], stats["total_bind_count"]) == (db.name, Decimal(1), None)
    assert 1_000_000 < stats["total_sent"] < 1_002_000


def test_jdbc(console: Database, db: Database) -> None:
    assert console.run(*JAVA, "Console").splitlines() == [f"{db.name} 1"] * 10


def test_debians_exporter(console: Database, db: Database) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["/usr/bin/prometheus-pgbouncer-exporter", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--pgbouncer-host", "127.0.0.1", "--pgbouncer-port", str(console.port), "--pgbouncer-user", USER]

    def listens() -> bool:
        assert exporter.poll() is None, "the exporter exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=console.environment()) as exporter, db.connect():
        try:
            wait_until(listens, "the exporter listens")
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            page = opener.open(f"http://127.0.0.1:{port}/metrics", timeout=PATIENCE).read().decode()
        finally:
            exporter.kill()
    assert f'pgbouncer_requests_total{{database="{db.name}"}} 1.0' in page
    assert f'pgbouncer_active_clients{{database="{db.name}",user="{USER}"}} 1.0' in page
    assert f'pgbouncer_pool_size{{database="{db.name}"}} {POOL_SIZE}.0' in page
    assert "pgbouncer_used_clients 2.0" in page
