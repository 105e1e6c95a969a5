"""Waiting for a condition, so that no test depends on how long something takes."""

import time
from collections.abc import Callable

# Reached only when something has hung, so it is generous enough for a machine under load.
PATIENCE = 60


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
