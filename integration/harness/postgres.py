"""A throwaway PostgreSQL on loopback."""

import os
import pwd
import random
import signal
import socket
import subprocess
from pathlib import Path

import psycopg

from harness.waiting import PATIENCE, wait_until

USER = "app"
PASSWORD = "app-password"


def find_programs() -> Path:
    if folder := os.environ.get("PG_BIN"):
        return Path(folder)
    found = [initdb.parent for initdb in Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    assert found, "PostgreSQL is not installed; install it or set PG_BIN"
    return max(found, key=lambda folder: float(folder.parent.name))


def _free_port() -> int:
    # Below the ephemeral range, so that no outgoing connection takes the port while the server is stopped.
    for port in random.sample(range(20000, 30000), 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise AssertionError("found no free port")


class Postgres:
    def __init__(self, folder: Path) -> None:
        self.programs = find_programs()
        self.port = _free_port()
        self._folder = folder
        self._log = folder / "postgres.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._identity = {}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self._identity = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def create(self) -> None:
        options = "-U postgres -E UTF8 --no-locale --no-sync --auth-local=trust --auth-host=scram-sha-256"
        assert self._spawn("initdb", "-D", "data", *options.split()).wait(PATIENCE) == 0, self.log()
        self.start()
        self.administer(f"CREATE ROLE {USER} LOGIN CREATEDB PASSWORD '{PASSWORD}'")
        self.administer(f"CREATE ROLE tenant ROLE {USER}")

    def start(self) -> None:
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": self._folder,
            "fsync": "off",
            "max_prepared_transactions": 20,
            # Not what frameworks ask for, so that their SET at login changes something.
            "timezone": "America/Lima",
        }
        self._process = self._spawn("postgres", "-D", "data", *(f"--{key}={value}" for key, value in settings.items()))
        wait_until(self._is_ready, "PostgreSQL accepts connections")

    def stop(self) -> None:
        if self._process:
            self._process.send_signal(signal.SIGINT)
            self._process.wait(PATIENCE)
            self._process = None

    def administer(self, statement: str) -> None:
        with psycopg.connect(host=str(self._folder), port=self.port, user="postgres", autocommit=True) as connection:
            connection.execute(statement)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def _is_ready(self) -> bool:
        assert self._process and self._process.poll() is None, self.log()
        try:
            self.administer("SELECT 1")
        except psycopg.OperationalError:
            return False
        return True

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            command = [self.programs / program, *arguments]
            return subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log, **self._identity)
