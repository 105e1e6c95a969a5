"""Django, through the project in clients/django."""

import pytest

from harness.database import CLIENTS, Database
from harness.programs import DJANGO


def test_migrations_apply_serve_threads_and_reverse(db: Database) -> None:
    assert "Applying shop.0002_details... OK" in db.run(*DJANGO, "migrate")
    assert db.value("SELECT indisvalid FROM pg_index WHERE indexrelid = 'by_stock'::regclass")
    db.run(*DJANGO, "trade")
    assert db.rows("SELECT count(*), sum(stock) FROM shop_product") == [(CLIENTS * 50 + 1, CLIENTS * 5)]
    db.run(*DJANGO, "migrate", "shop", "zero")
    assert db.value("SELECT to_regclass('shop_product')") is None


@pytest.mark.parametrize("processes", [1, 2])
def test_the_test_runner_creates_clones_and_drops_its_databases(db: Database, processes: int) -> None:
    # The second run meets the pools and the catalog knowledge of a database that no longer exists.
    for _ in range(2):
        assert "Ran 3 tests" in db.run(*DJANGO, "test", "shop", "--noinput", f"--parallel={processes}")
        assert db.rows(f"SELECT datname FROM pg_database WHERE datname ^@ 'test_{db.name}'") == []
