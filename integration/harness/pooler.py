"""A pgsluice process in transaction mode, in front of every database of one server."""

import http.client
import os
import re
import subprocess
from pathlib import Path

from harness.postgres import PASSWORD, USER
from harness.waiting import PATIENCE, wait_until

POOL_SIZE = 4


class Pooler:
    def __init__(self, folder: Path, server_port: int, more_settings: str, target: str = "any") -> None:
        config, self._log = folder / "pgsluice.yaml", folder / "pgsluice.log"
        config.write_text(
            "listen: 127.0.0.1:0\n"
            "http: {listen: '127.0.0.1:0'}\n"
            f"databases: {{'*': {{host: 127.0.0.1, port: {server_port}, target: {target}}}}}\n"
            f"users: {{{USER}: {{password: {PASSWORD}}}}}\n"
            f"pool: {{mode: transaction, size: {POOL_SIZE}}}\n"
            f"{more_settings}\n"
        )
        with self._log.open("wb") as log:
            self._process = subprocess.Popen([os.environ["PGSLUICE_BIN"], "--config", config], stdout=log, stderr=log)

    @property
    def port(self) -> int:
        return self._port_logged_with("listening")

    @property
    def http_port(self) -> int:
        return self._port_logged_with("serving HTTP")

    def get(self, path: str) -> str:
        connection = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=PATIENCE)
        connection.request("GET", path)
        text = connection.getresponse().read().decode()
        connection.close()
        return text

    def metric(self, name: str) -> float:
        """The sum over all labels."""
        return sum(map(float, re.findall(rf"^pgsluice_{name}(?:{{.*}})? (\S+)$", self.get("/metrics"), re.MULTILINE)))

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _port_logged_with(self, message: str) -> int:
        def find() -> re.Match[str] | None:
            assert self._process.poll() is None, f"pgsluice exited:\n{self.log()}"
            return re.search(rf"{message}.*127\.0\.0\.1:(\d+)\D", self.log())

        wait_until(find, f"pgsluice logs '{message}'")
        return int(find()[1])
