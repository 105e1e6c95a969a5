"""Clients that repeat one piece of work, reconnect when they must, and note every outcome."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import psycopg

from stack import wait_until

Work = Callable[[psycopg.Connection], object]


def connect(url: str) -> psycopg.Connection:
    return psycopg.connect(url, autocommit=True)


@dataclass(frozen=True)
class Outcome:
    client: int
    began: float
    ended: float
    error: psycopg.Error | None


class Crowd:
    def __init__(self, url: str, size: int, work: Work, pause: float = 0.02) -> None:
        self.outcomes: list[Outcome] = []
        self.disconnects: list[float] = []
        self.failed_logins: list[psycopg.Error] = []
        self._url, self._work, self._pause = url, work, pause
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[client], daemon=True) for client in range(size)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        try:
            self.wait_until_all_served(0)
        except BaseException:
            self._stopped.set()
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stopped.set()
        if not failure:
            wait_until(lambda: not any(thread.is_alive() for thread in self._threads), "every client has finished")
        for cause, count in Counter(str(each.error).splitlines()[0] for each in self.failures()).most_common():
            print(f"  {count} failed: {cause}")

    def wait_until_all_served(self, after: float) -> list[float]:
        """Returns when each client first succeeded after that time, in order."""

        def firsts() -> dict[int, float]:
            return {each.client: each.ended for each in reversed(self.successes()) if each.ended > after}

        wait_until(lambda: len(firsts()) == len(self._threads), "every client has been served")
        return sorted(firsts().values())

    def successes(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]

    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error]

    def _run(self, client: int) -> None:
        while not self._stopped.is_set():
            try:
                connection = connect(self._url)
            except psycopg.Error as error:
                self.failed_logins.append(error)
                self._stopped.wait(0.5)
                continue
            with connection:
                while not connection.closed and not self._stopped.wait(2 * self._pause * random.random()):
                    self._attempt(client, connection)
                if connection.closed:
                    self.disconnects.append(time.monotonic())

    def _attempt(self, client: int, connection: psycopg.Connection) -> None:
        began, failure = time.monotonic(), None
        try:
            self._work(connection)
        except psycopg.Error as error:
            failure = error
        self.outcomes.append(Outcome(client, began, time.monotonic(), failure))
