"""Client-side pools while PostgreSQL is down: a refusal must not become a storm of logins."""

import subprocess
import sys
from collections.abc import Callable, Iterator

import psycopg
import pytest

from harness.database import CLIENTS, Database
from harness.pooler import Pooler
from harness.postgres import Postgres
from harness.programs import DJANGO, JAVA, SOURCES
from harness.waiting import wait_until

PROGRAMS = {
    "hikari": [*JAVA, "HikariRequests"],
    "sqlalchemy-psycopg": [sys.executable, SOURCES / "sqlalchemy_requests.py", "psycopg"],
    "sqlalchemy-asyncpg": [sys.executable, SOURCES / "sqlalchemy_requests.py", "asyncpg"],
    "django": [*DJANGO, "requests"],
}
BREAKER_CLOSED = 0


@pytest.fixture
def pooler_settings(program: str) -> str:
    # Django's health check is `SELECT 1`, which is otherwise a real query.
    more = ", answer_select_1: true" if program == "django" else ""
    # A request that queued would outlast the test, so failing fast needs no stopwatch.
    return f"breaker: {{trip_after: 1s{more}}}\nadmission: {{queue: {{max_wait: 1h}}}}"


@pytest.fixture
def request_on_each_connection(db: Database, program: str) -> Iterator[Callable[[], set[str]]]:
    def outcomes() -> set[str]:
        print(file=app.stdin, flush=True)
        return {app.stdout.readline().strip() for _ in range(CLIENTS)}

    db.execute("CREATE TABLE answer AS SELECT 'served' AS word")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(PROGRAMS[program], env=db.environment(), **pipes) as app:
        yield outcomes
        app.kill()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_pool_fails_fast_keeps_its_connections_and_recovers(
    db: Database, postgres: Postgres, pooler: Pooler, request_on_each_connection: Callable[[], set[str]]
) -> None:
    def is_refused() -> bool:
        try:
            db.value("SELECT word FROM answer")
        except psycopg.Error as error:
            return error.sqlstate == "55000"
        return False

    assert request_on_each_connection() == {"served"}
    postgres.stop()
    try:
        wait_until(is_refused, "the breaker opens")
        logins = pooler.metric("logins_total")
        assert logins > CLIENTS
        for _ in range(3):
            for outcome in request_on_each_connection():
                assert "pgsluice: the breaker is open" in outcome
    finally:
        postgres.start()
    wait_until(lambda: pooler.metric("breaker_state") == BREAKER_CLOSED, "the breaker closes")
    assert request_on_each_connection() == {"served"}
    assert pooler.metric("logins_total") - logins == 0, "the pool replaced connections"
