"""One database at one address, as each kind of client is told of it."""

import os
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psycopg

from harness.pooler import POOL_SIZE
from harness.postgres import PASSWORD, USER
from harness.waiting import PATIENCE

CLIENTS = 3 * POOL_SIZE


@dataclass(frozen=True)
class Database:
    name: str
    port: int

    def url(self, scheme: str = "postgresql") -> str:
        return f"{scheme}://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{self.name}"

    def environment(self) -> dict[str, str]:
        return os.environ | {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(self.port),
            "PGUSER": USER,
            "PGPASSWORD": PASSWORD,
            "PGDATABASE": self.name,
            "CLIENTS": str(CLIENTS),
        }

    def connect(self, autocommit: bool = False) -> psycopg.Connection:
        return psycopg.connect(self.url(), autocommit=autocommit)

    def execute(self, statements: str) -> None:
        with self.connect(autocommit=True) as connection:
            connection.execute(statements)

    def rows(self, query: str) -> list[tuple]:
        with self.connect(autocommit=True) as connection:
            return connection.execute(query).fetchall()

    def value(self, query: str) -> object:
        [(value,)] = self.rows(query)
        return value

    def run(self, *command: str | Path, stdin: str = "") -> str:
        """Runs a program that must succeed, and returns all that it printed."""
        done = subprocess.run(
            command,
            env=self.environment(),
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def with_each_client(self, work: Callable[[psycopg.Connection, int], None], autocommit: bool = False) -> None:
        """Nobody disconnects until all have finished, so clients that kept their backends would starve the rest."""
        connections = [self.connect(autocommit) for _ in range(CLIENTS)]

        def serve(client: int) -> None:
            try:
                work(connections[client], client)
                connections[client].commit()
            except BaseException:
                connections[client].close()
                raise

        try:
            concurrently(serve)
        finally:
            for connection in connections:
                connection.close()


def concurrently(work: Callable[[int], object], clients: int = CLIENTS) -> list:
    start = threading.Barrier(clients)

    def begin(client: int) -> object:
        start.wait()
        return work(client)

    with ThreadPoolExecutor(clients) as threads:
        return list(threads.map(begin, range(clients)))
