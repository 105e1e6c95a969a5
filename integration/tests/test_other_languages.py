"""Drivers in other languages. The assertions are in their programs, in clients/."""

import pytest

from harness.database import Database, concurrently
from harness.programs import ACTIVE_RECORD, JAVA, NODE, PDO, SQLX


@pytest.mark.parametrize("scenario", ["migrations", "models", "schema_change"])
def test_active_record(db: Database, scenario: str) -> None:
    assert db.run(*ACTIVE_RECORD, scenario).endswith("passed\n")


@pytest.mark.parametrize(
    "scenario",
    ["prepare_threshold", "schema_change", "batches", "large_objects", "fetch_size", "connection_properties"],
)
def test_jdbc(db: Database, scenario: str) -> None:
    assert db.run(*JAVA, "Jdbc", scenario).endswith("passed\n")


@pytest.mark.parametrize("scenario", ["pool", "named_statements", "transactions", "cursors", "notifications"])
def test_node_postgres(db: Database, scenario: str) -> None:
    assert db.run(*NODE, scenario).endswith("passed\n")


@pytest.mark.parametrize("scenario", ["migrations", "transactions", "statement_cache", "listeners"])
def test_sqlx(db: Database, scenario: str) -> None:
    assert db.run(*SQLX, scenario).endswith("passed\n")


@pytest.mark.parametrize(
    "scenario",
    [
        "prepared_statements",
        "last_insert_id",
        "last_insert_id_of_a_sequence",
        "last_insert_id_with_a_trigger",
        "currval_inside_the_next_insert",
        "lastval_inside_the_next_insert_fails_rather_than_misleads",
        "scrolling_cursors",
    ],
)
def test_pdo(db: Database, scenario: str) -> None:
    db.execute("""
        CREATE TABLE arrivals ();
        CREATE TABLE items (id serial, client int, n int CHECK (n >= 0));
        CREATE TABLE links (parent int, id serial);
        CREATE TABLE audited (id int GENERATED ALWAYS AS IDENTITY, client int, n int);
        CREATE TABLE log (id int GENERATED ALWAYS AS IDENTITY (START 100000), client int);
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO log (client) VALUES (NEW.client); RETURN NEW; END';
        CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW EXECUTE FUNCTION audit()
    """)
    assert set(concurrently(lambda client: db.run(*PDO, scenario, str(client)))) == {"passed\n"}
