"""A compose stack that lasts for one scene, and the ways to watch it."""

import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

PATIENCE = 90
_http = build_opener(ProxyHandler({}))


def claim(holds: object, what: str) -> None:
    assert holds, what
    print(f"  ok: {what}")


def wait_until(condition: Callable[[], object], what: str) -> float:
    """Returns the time at which it was first seen to hold."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return time.monotonic()


def docker(*arguments: str, with_errors: bool = False) -> str:
    done = subprocess.run(["docker", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"docker {' '.join(arguments)}:\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr if with_errors else done.stdout


def published(container: str, port: int) -> str:
    return docker("port", container, str(port)).split()[0]


def get(address: str, path: str) -> str | None:
    try:
        with _http.open(f"http://{address}{path}", timeout=10) as response:
            return response.read().decode()
    except OSError:
        return None


class Pooler:
    def __init__(self, container: str) -> None:
        self.container = container
        self.http = published(container, 9127)

    def wait_until_ready(self) -> None:
        wait_until(lambda: get(self.http, "/readyz"), "a pooler is ready")

    def metric(self, name: str, labels: str = "") -> float:
        """The sum of the series whose labels contain this text."""
        page = get(self.http, "/metrics")
        assert page, "a pooler does not answer"
        series = re.findall(rf"^pgsluice_{name}({{.*}})? (\S+)$", page, re.MULTILINE)
        return sum(float(value) for found, value in series if labels in found)


class Stack:
    def __init__(self, files: tuple[str, ...]) -> None:
        self._options = ["--project-name=pgsluice-scene", *(f"--file={file}" for file in files)]

    def compose(self, *arguments: str) -> str:
        return docker("compose", *self._options, *arguments)

    def containers(self, service: str) -> list[str]:
        found = self.compose("ps", "--quiet", service).split()
        assert found, f"{service} is not running:\n{self.compose('logs', '--tail=25', service)}"
        return found

    def poolers(self) -> list[Pooler]:
        return [Pooler(container) for container in self.containers("pgsluice")]

    def url(self, service: str, port: int, user: str = "app", database: str = "app") -> str:
        return f"postgres://{user}:demo@{published(self.containers(service)[0], port)}/{database}"


@contextmanager
def running(files: tuple[str, ...], *services: str) -> Iterator[Stack]:
    stack = Stack(files)
    try:
        print("Building and starting the stack. The first build takes minutes.")
        stack.compose("up", "--build", "--detach", *services)
        yield stack
    except Exception:
        print(stack.compose("logs", "--index=1", "--tail=40", "pgsluice"))
        raise
    finally:
        stack.compose("down", "--volumes", "--remove-orphans", "--timeout=0")
