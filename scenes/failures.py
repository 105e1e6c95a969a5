"""Things going wrong for a fleet: the stack in fleet/compose.yml."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg.rows import dict_row

from crowd import Crowd, connect
from stack import Pooler, Stack, claim, docker, running, wait_until

FLEET, HELD = "scenes/fleet/compose.yml", "scenes/fleet/held.yml"
TRIP_AFTER = 5
FLEET_TOTAL = 80
DROP_EVERYTHING = """
    table inet partition {
        chain input { type filter hook input priority 0; iifname != "lo" drop; }
        chain output { type filter hook output priority 0; oifname != "lo" drop; }
    }
"""


class Ledger:
    """Writes each number once, to a table with no key that could hide a second write."""

    def __init__(self, url: str) -> None:
        self.acknowledged: list[int] = []
        self.broken_transactions: list[psycopg.Error] = []
        self._url, self._numbers = url, itertools.count()
        with connect(url) as connection:
            connection.execute("CREATE TABLE ledger (number bigint)")

    def write(self, connection: psycopg.Connection) -> None:
        self.acknowledged.append(self._insert(connection))

    def write_slowly(self, connection: psycopg.Connection) -> None:
        connection.execute("BEGIN")
        try:
            first = self._insert(connection)
            time.sleep(0.2)
            second = self._insert(connection)
            connection.execute("COMMIT")
        except psycopg.Error as error:
            self.broken_transactions.append(error)
            connection.close()
            raise
        self.acknowledged += [first, second]

    def audit(self) -> None:
        with connect(self._url) as connection:
            found = Counter(number for (number,) in connection.execute("SELECT number FROM ledger"))
        lost = [number for number in self.acknowledged if number not in found]
        claim(not lost, f"{len(lost)} of {len(self.acknowledged)} acknowledged writes are missing")
        claim(max(found.values()) == 1, "no write is there twice")

    def _insert(self, connection: psycopg.Connection) -> int:
        number = next(self._numbers)
        connection.execute("INSERT INTO ledger VALUES (%s)", [number])
        return number


def wait_until_balanced(url: str, poolers: list[Pooler]) -> None:
    """Until HAProxy has sent each of these new poolers a client."""
    unused = list(poolers)

    def are_all_used() -> bool:
        for _ in unused:
            with suppress(psycopg.OperationalError):
                connect(url).close()
        unused[:] = [pooler for pooler in unused if not pooler.metric("logins_total")]
        return not unused

    for pooler in poolers:
        pooler.wait_until_ready()
    wait_until(are_all_used, "HAProxy uses every pooler")


@contextmanager
def fleet(*more_services: str) -> Iterator[tuple[Stack, list[Pooler], str]]:
    with running((FLEET,), "haproxy", *more_services) as stack:
        poolers, url = stack.poolers(), stack.url("haproxy", 6432)
        wait_until_balanced(url, poolers)
        print("Watch it at", ", ".join(f"http://{pooler.http}" for pooler in poolers))
        yield stack, poolers, url


@contextmanager
def idle_clients(url: str) -> Iterator[None]:
    """Claims that they keep their connections, and their sessions."""

    def is_intact(client: psycopg.Connection, number: int) -> bool:
        try:
            return client.execute("SELECT current_setting('app.number')::int").fetchone() == (number,)
        except psycopg.Error:
            return False

    clients = [connect(url) for _ in range(30)]
    for number, client in enumerate(clients):
        client.execute(f"SET app.number = {number}")
    yield
    intact = sum(is_intact(client, number) for number, client in enumerate(clients))
    claim(intact == len(clients), f"{intact} of {len(clients)} idle clients kept their connections and settings")


def promote(url: str) -> float:
    """Returns the last time at which it was surely still a standby."""
    with connect(url) as standby:
        last = time.monotonic()
        standby.execute("SELECT pg_promote(wait => false)")
        while True:
            asked = time.monotonic()
            if standby.execute("SELECT pg_is_in_recovery()").fetchone() == (False,):
                return last
            last = asked
            time.sleep(0.01)


def failover() -> None:
    """Under write load the primary is killed, and its standby is promoted."""
    with fleet() as (stack, _, url):
        ledger = Ledger(url)
        with idle_clients(url), Crowd(url, 24, ledger.write) as writers:
            time.sleep(5)
            print(f"Killing the primary, and promoting the standby {TRIP_AFTER + 2} s later.")
            stack.compose("kill", "primary")
            time.sleep(TRIP_AFTER + 2)
            promoted = promote(stack.url("standby", 5432, "postgres"))
            first, *_, last = (at - promoted for at in writers.wait_until_all_served(promoted))
            time.sleep(3)
        print(f"{len(writers.disconnects)} writers had to reconnect.")
        claim(last < 2, f"writes resumed {first:.2f} s after the promotion, and for every writer by {last:.2f} s")
        ledger.audit()


def partition() -> None:
    """Under write load the primary's packets vanish, and then come back."""
    with fleet("firewall") as (stack, poolers, url):
        ledger, [firewall] = Ledger(url), stack.containers("firewall")

        def count_up() -> float:
            return sum(pooler.metric("server_up", "primary") for pooler in poolers)

        with idle_clients(url), Crowd(url, 24, ledger.write) as writers:
            time.sleep(3)
            claim(count_up() == len(poolers), "every pooler sees the primary")
            print(f"Dropping the primary's packets for {3 * TRIP_AFTER} s.")
            docker("exec", firewall, "nft", DROP_EVERYTHING)
            noticed = wait_until(lambda: count_up() == 0, "every pooler has noticed")
            cut = writers.successes()[-1].ended
            claim(noticed - cut < TRIP_AFTER, f"every pooler noticed within {noticed - cut:.2f} s of the last write")
            time.sleep(max(0, cut + 3 * TRIP_AFTER - time.monotonic()))
            healed = time.monotonic()
            docker("exec", firewall, "nft", "flush ruleset")
            first, *_, last = (at - healed for at in writers.wait_until_all_served(healed))
            print(f"Writes resumed {first:.2f} s after the packets did, and for every writer by {last:.2f} s.")
            # Commits wait until the standby has noticed too, which can open a breaker once more.
            closed = wait_until(lambda: not any(each.metric("breaker_state") for each in poolers), "breakers close")
            writers.wait_until_all_served(closed)
            print(f"Every breaker was closed after {closed - healed:.2f} s.")
        print(f"{len(writers.disconnects)} writers had to reconnect.")
        ledger.audit()


def twenty() -> None:
    """Twenty poolers, each with a pool of 20, start at once under load."""
    with running((FLEET, HELD), "haproxy") as stack, connect(stack.url("primary", 5432, "postgres")) as server:
        # Samples can miss a peak. The server misses none, and logs each connection that it refuses.
        server.execute(f"ALTER ROLE app CONNECTION LIMIT {FLEET_TOTAL}")
        poolers, url, samples, is_over = stack.poolers(), stack.url("haproxy", 6432), [], threading.Event()

        def sample() -> None:
            while not is_over.wait(0.02):
                samples.extend(server.execute("SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'").fetchone())

        sampler = threading.Thread(target=sample, daemon=True)
        sampler.start()
        try:
            started = time.monotonic()
            docker("kill", "--signal=USR1", *(pooler.container for pooler in poolers))
            print(f"Started {len(poolers)} poolers within {time.monotonic() - started:.1f} s.")
            with Crowd(url, 100, hold_a_backend) as early:
                wait_until_balanced(url, poolers)
                print(f"All were ready and in use after {time.monotonic() - started:.1f} s.")
                with Crowd(url, 300, hold_a_backend) as late:
                    time.sleep(10)
        finally:
            is_over.set()
            sampler.join()
        log = docker("logs", *stack.containers("primary"), with_errors=True)
        claim(all(pooler.metric("admitted_total") for pooler in poolers), "every pooler served transactions")
        claim(max(samples) <= FLEET_TOTAL, f"the server saw at most {max(samples)} connections, of {FLEET_TOTAL}")
        claim("too many connections" not in log, f"with a limit of {FLEET_TOTAL} of its own, it refused none")
        failures, outcomes = early.failures() + late.failures(), early.outcomes + late.outcomes
        claim(not failures, f"{len(failures)} of {len(outcomes)} transactions failed")


def hold_a_backend(connection: psycopg.Connection) -> None:
    connection.execute("SELECT pg_sleep(0.2)")


def rolling_restart() -> None:
    """The poolers are restarted in turn, while clients spend most of their time inside transactions."""
    with fleet() as (_, poolers, url):
        ledger = Ledger(url)
        with Crowd(url, 36, ledger.write_slowly) as writers:
            for number, pooler in enumerate(poolers, 1):
                began, before = time.monotonic(), len(writers.disconnects)
                docker("restart", "--time=35", pooler.container)
                wait_until_balanced(url, [Pooler(pooler.container)])
                moved = len(writers.disconnects) - before
                print(f"Pooler {number} is back after {time.monotonic() - began:.1f} s; {moved} clients moved.")
        broken = ledger.broken_transactions
        claim(len(writers.disconnects) >= 36, "clients were let go, and reconnected")
        claim(not broken, f"{len(broken)} of {len(writers.successes()) + len(broken)} transactions in progress failed")
        claim(not writers.failed_logins, f"{len(writers.failed_logins)} logins failed")
        ledger.audit()


def cancel() -> None:
    """The balancer sends each cancel to another pooler than its client's, and hides no client's address."""
    with fleet() as (stack, _, url), connect(stack.url("primary", 5432, "postgres")) as server:
        is_asleep = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"

        def cancel_when_asleep(client: psycopg.Connection) -> None:
            wait_until(lambda: server.execute(is_asleep).rowcount, "the statement runs")
            client.cancel_safe()

        cancelled = 0
        # A login and its cancel are two connections in a row, which round robin never gives to one pooler.
        for _ in range(6):
            with connect(url) as client:
                canceller = threading.Thread(target=cancel_when_asleep, args=[client])
                canceller.start()
                try:
                    client.execute("SELECT pg_sleep(10)")
                except psycopg.errors.QueryCanceled:
                    cancelled += 1
                canceller.join()
        claim(cancelled == 6, f"{cancelled} of 6 statements were cancelled")

        [haproxy] = stack.containers("haproxy")
        balancer = docker("inspect", "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", haproxy)
        with connect(stack.url("haproxy", 6432, database="pgsluice")) as console:
            seen = {row["addr"] for row in console.cursor(row_factory=dict_row).execute("SHOW CLIENTS")}
        claim(seen and balancer.strip() not in seen, f"pgsluice sees clients at {seen}, not at {balancer.strip()}")
