"""Herds against the stack in docker-compose.yml, with pgsluice on its default settings."""

import random
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from crowd import Crowd, connect
from stack import Pooler, Stack, claim, docker, get, published, running, wait_until

POOL_SIZE = 20
SERVICE_CONNECTIONS = 2
ORDERS = 200_000
OPEN, CLOSED = 2, 0


@contextmanager
def shop() -> Iterator[tuple[Stack, Pooler, str]]:
    with running(("docker-compose.yml",), "prometheus") as stack:
        [pooler] = stack.poolers()
        print(f"Watch it at http://{pooler.http}")
        yield stack, pooler, stack.url("pgsluice", 6432)


def create_orders(url: str) -> None:
    with connect(url) as connection:
        connection.execute("CREATE TABLE orders (id int PRIMARY KEY, product int, cents int)")
        connection.execute("INSERT INTO orders SELECT n, n %% 997, n %% 9973 FROM generate_series(1, %s) n", [ORDERS])
        connection.execute("ANALYZE orders")


def deploy_storm() -> None:
    """A hundred app workers start cold at once, with ten connections each."""
    with shop() as (stack, pooler, _):
        stack.compose("build", "worker")
        direct = "--env=DIRECT_URL=postgres://app:demo@postgres/app"
        table = stack.compose("run", "--rm", "--no-deps", "--no-TTY", direct, "worker", "compare", "--workers=100")
        print(table)
        counts = re.findall(r"^  (\w.*?) +(\d+) +(\d+)$", table, re.MULTILINE)
        rows = {label: (int(alone), int(pooled)) for label, alone, pooled in counts}
        claim(rows["refused: too many clients"][0] > 0, "on its own, PostgreSQL turns clients away")
        claim(rows["succeeded"][1] == 100 * 50, f"through pgsluice all {rows['succeeded'][1]} requests succeed")
        logins, peak = pooler.metric("logins_total"), rows["peak server connections"][1]
        claim(peak <= POOL_SIZE + SERVICE_CONNECTIONS, f"{logins:.0f} logins became {peak} server connections")


def slow_database() -> None:
    """The database loses nearly all of its CPU under steady load, and gets it back."""

    def add_up(connection: psycopg.Connection) -> None:
        first = random.randrange(ORDERS)
        connection.execute("SELECT sum(cents) FROM orders WHERE id BETWEEN %s AND %s", [first, first + 20_000])

    with shop() as (stack, pooler, url):
        create_orders(url)
        [postgres], prometheus = stack.containers("postgres"), published(stack.containers("prometheus")[0], 9090)
        with Crowd(url, 60, add_up, pause=1) as crowd:
            time.sleep(15)
            print("Leaving PostgreSQL a hundredth of a core.")
            docker("update", "--cpu-period=100000", "--cpu-quota=1000", postgres)
            slowed = time.monotonic()
            opened = wait_until(lambda: pooler.metric("breaker_state") == OPEN, "the breaker opens")
            print(f"The breaker opened after {opened - slowed:.1f} s.")
            wait_until(lambda: "PgsluiceBreakerOpen" in (get(prometheus, "/api/v1/alerts") or ""), "an alert fires")
            print("Prometheus raised PgsluiceBreakerOpen.")
            time.sleep(3)
            print("Giving the CPU back.")
            docker("update", "--cpu-quota=-1", postgres)
            restored = time.monotonic()
            closed = wait_until(lambda: pooler.metric("breaker_state") == CLOSED, "the breaker closes")
            crowd.wait_until_all_served(closed)
            print(f"The breaker closed after {closed - restored:.1f} s, and every client is served again.")
        refusals = [each.ended - each.began for each in crowd.failures() if each.began > opened]
        claim({each.error.sqlstate for each in crowd.failures()} == {"55000"}, "every failure was a refusal")
        median = statistics.median(refusals)
        claim(median < 0.1, f"while it was open, {len(refusals)} refusals took {1000 * median:.1f} ms at the median")
        claim(not crowd.disconnects, "no client lost its connection")


def stampede() -> None:
    """Two hundred clients keep asking for one costly report: as it is, then with a cache hint."""
    report = "SELECT product, sum(cents) AS takings FROM orders GROUP BY product ORDER BY 2 DESC LIMIT 10"

    with shop() as (stack, _, url):
        create_orders(url)
        with connect(url) as connection:
            connection.execute("ALTER SYSTEM SET log_statement = 'all'")
            connection.execute("SELECT pg_reload_conf()")

        def executions() -> int:
            return len(re.findall(r"LOG: +(?:statement|execute).* AS takings", stack.compose("logs", "postgres")))

        def ask(statement: str) -> tuple[int, int]:
            before = executions()
            with Crowd(url, 200, lambda connection: connection.execute(statement), pause=0.2) as crowd:
                time.sleep(10)
            claim(not crowd.failures(), "no request failed")
            return len(crowd.outcomes), executions() - before

        asked, ran = ask(report)
        claim(0 < ran < asked / 2, f"merged: {asked} requests ran {ran} times, by the server's log")
        asked, ran = ask(f"/* pgsluice: ttl=2s */ {report}")
        claim(0 < ran < asked / 50, f"cached for 2 s: {asked} requests ran {ran} times")
