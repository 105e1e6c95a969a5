"""PostgreSQL's own programs: psql, pgbench, pg_dump and pg_restore."""

import re
from pathlib import Path

import pytest

from harness.database import CLIENTS, Database, concurrently
from harness.pooler import POOL_SIZE
from harness.postgres import Postgres
from harness.programs import SOURCES


def test_psql_prints_what_it_prints_without_the_pooler(db: Database, direct: Database, postgres: Postgres) -> None:
    direct.execute((SOURCES / "schema.sql").read_text())

    def transcript(database: Database, client: int) -> str:
        script = (SOURCES / "psql_script.sql").read_text()
        return database.run(postgres.programs / "psql", "-X", "-v", f"client={client}", stdin=script)

    expected = [transcript(direct, client) for client in range(CLIENTS)]
    assert "finished as client 0" in expected[0]
    assert concurrently(lambda client: transcript(db, client)) == expected


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_pgbench_finishes_with_balanced_books(db: Database, postgres: Postgres, protocol: str) -> None:
    pgbench = postgres.programs / "pgbench"
    db.run(pgbench, "--initialize")
    for script in ["select-only", "tpcb-like"]:
        # One thread, so that a Parse that waits for a backend also stalls the transactions that hold them all.
        report = db.run(pgbench, "-b", script, "-M", protocol, "-c", "20", "-j", "1", "-t", "25")
        assert "actually processed: 500/500" in report
    [(count, total)] = db.rows("SELECT count(*), sum(delta) FROM pgbench_history")
    assert count == 500
    for balance, table in [("abalance", "accounts"), ("tbalance", "tellers"), ("bbalance", "branches")]:
        assert db.value(f"SELECT sum({balance}) FROM pgbench_{table}") == total


@pytest.mark.parametrize("options", [["-Mextended"], ["-Mprepared"], ["-Mprepared", "--connect"]], ids=" ".join)
def test_pgbench_pipelines_whole_transactions(db: Database, postgres: Postgres, options: list[str]) -> None:
    db.execute("CREATE TABLE counter AS SELECT 0 AS n; CREATE TABLE log (client int)")
    script = r"""
        \startpipeline
        BEGIN;
        UPDATE counter SET n = n + 1;
        INSERT INTO log VALUES (:client_id);
        COMMIT;
        SELECT n FROM counter;
        \endpipeline
    """
    db.run(postgres.programs / "pgbench", "-n", "-f", "-", *options, "-c", str(CLIENTS), "-t", "8", stdin=script)
    assert db.value("SELECT n FROM counter") == CLIENTS * 8
    assert db.rows("SELECT client, count(*) FROM log GROUP BY 1 ORDER BY 1") == [(n, 8) for n in range(CLIENTS)]


@pytest.mark.parametrize(
    ("dump_options", "restore_options"),
    [
        pytest.param(["-Fp"], None, id="plain"),
        pytest.param(["-Fc"], [], id="custom"),
        pytest.param(["-Fc", "--inserts"], ["--single-transaction"], id="inserts"),
        # The dump's leader and each of its workers hold a transaction throughout; a restore's workers do not.
        pytest.param(["-Fd", f"-j{POOL_SIZE - 1}"], [f"-j{CLIENTS}"], id="parallel"),
    ],
)
def test_a_dump_restores_to_the_same_database(
    db: Database,
    direct: Database,
    postgres: Postgres,
    tmp_path: Path,
    dump_options: list[str],
    restore_options: list[str] | None,
) -> None:
    programs, dump, copy = postgres.programs, tmp_path / "dump", f"{db.name}_copy"

    def contents(name: str) -> str:
        # Newer versions wrap a dump in a random key.
        return re.sub(r"(?m)^\\(un)?restrict .*$", "", direct.run(programs / "pg_dump", name))

    direct.execute((SOURCES / "schema.sql").read_text())
    db.run(programs / "pg_dump", *dump_options, "-f", dump)
    db.run(programs / "createdb", copy)
    if restore_options is None:
        db.run(programs / "psql", "-X", "-v", "ON_ERROR_STOP=1", "-d", copy, "-f", dump)
    else:
        db.run(programs / "pg_restore", *restore_options, "-d", copy, dump)
    original = contents(db.name)
    assert "customer 200" in original
    assert contents(copy) == original
    db.run(programs / "dropdb", copy)
