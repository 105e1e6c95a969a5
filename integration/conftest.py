"""One PostgreSQL for the whole run; a database and a pooler for each test."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.database import Database
from harness.pooler import Pooler
from harness.postgres import USER, Postgres
from harness.waiting import wait_until

_serial = itertools.count()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--direct", action="store_true", help="leave the pooler out, to tell its faults from a test's")


def pytest_configure() -> None:
    # The user's own libpq settings must not steer any client.
    for name in [name for name in os.environ if name.startswith("PG") and name not in ("PG_BIN", "PGSLUICE_BIN")]:
        del os.environ[name]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("direct"):
        items[:] = [item for item in items if "pooler" not in item.fixturenames]


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    # Not under pytest's own temporary folder, which `nobody` cannot enter.
    with tempfile.TemporaryDirectory(prefix="pgsluice-") as folder:
        server = Postgres(Path(folder))
        try:
            server.create()
            yield server
        finally:
            server.stop()


@pytest.fixture
def pooler_settings() -> str:
    return ""


@pytest.fixture
def target() -> str:
    return "any"


@pytest.fixture
def pooler(postgres: Postgres, tmp_path: Path, pooler_settings: str, target: str) -> Iterator[Pooler]:
    pooler, earlier = Pooler(tmp_path, postgres.port, pooler_settings, target), len(postgres.log())
    try:
        yield pooler
        assert "panicked" not in pooler.log()
        wait_until(lambda: pooler.metric("pinned") + pooler.metric("backends_leased") == 0, "every backend is free")
    finally:
        pooler.stop()
        print(f"pgsluice:\n{pooler.log()[-3000:]}\nPostgreSQL:\n{postgres.log()[earlier:][-3000:]}")


@pytest.fixture
def direct(postgres: Postgres) -> Iterator[Database]:
    """The test's database without the pooler, to see what really reached it."""
    name = f"db{next(_serial)}"
    postgres.administer(f"CREATE DATABASE {name} OWNER {USER}")
    yield Database(name, postgres.port)
    postgres.administer(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def db(direct: Database, request: pytest.FixtureRequest) -> Database:
    """The test's database through the pooler."""
    if request.config.getoption("direct"):
        return direct
    return Database(direct.name, request.getfixturevalue("pooler").port)
