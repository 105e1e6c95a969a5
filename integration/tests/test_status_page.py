"""The status page in Chromium, while real clients use the pooler."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from selenium import webdriver

from harness.database import CLIENTS, Database
from harness.pooler import POOL_SIZE, Pooler
from harness.postgres import PASSWORD, Postgres
from harness.waiting import wait_until


class Page:
    def __init__(self, browser: webdriver.Chrome) -> None:
        self.browser = browser

    def texts(self, selector: str) -> list[str]:
        # In one step, since the page replaces its elements every second.
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector: str, text: str) -> None:
        wait_until(lambda: text in self.texts(selector), f"{selector} shows {text!r}")

    def wait_for_plotted(self, plot: str, tone: str) -> None:
        """Until a line has left the floor at some time."""
        script = "return document.querySelector(arguments[0])?.getBBox().height"
        wait_until(lambda: self.browser.execute_script(script, f"#{plot} .{tone} polyline"), f"{plot} plots {tone}")


@pytest.fixture(scope="module")
def browser() -> Iterator[webdriver.Chrome]:
    options = webdriver.ChromeOptions()
    # Chromium's sandbox does not start as root.
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1280,900"):
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as browser:
        yield browser


@pytest.fixture
def pooler_settings() -> str:
    return "breaker: {trip_after: 1s}\nadmission: {queue: {max_wait: 1h}}"


@pytest.fixture
def page(browser: webdriver.Chrome, pooler: Pooler) -> Iterator[Page]:
    browser.get(f"http://127.0.0.1:{pooler.http_port}/")
    page = Page(browser)
    page.wait_for("#verdict strong", "Idle")
    yield page
    complaints = [entry for entry in browser.get_log("browser") if entry["source"] != "network"]
    browser.get("about:blank")
    assert complaints == []


@contextlib.contextmanager
def repeating(db: Database, *statements: str) -> Iterator[None]:
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.wait(0.05):
            for statement in statements:
                with contextlib.suppress(psycopg.Error):
                    db.execute(statement)

    with ThreadPoolExecutor() as threads:
        done = threads.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        done.result()


def test_a_herd_is_shown_waiting_and_then_admitted(db: Database, direct: Database, page: Page) -> None:
    db.execute("CREATE TABLE visits (client int)")
    with ThreadPoolExecutor(CLIENTS) as threads, direct.connect() as blocker:
        blocker.execute("LOCK visits")
        visits = threads.map(db.execute, [f"INSERT INTO visits VALUES ({client})" for client in range(CLIENTS)])
        page.wait_for("#verdict strong", "Holding a herd")
        page.wait_for("#waiting", str(CLIENTS - POOL_SIZE))
        page.wait_for("#backends", str(POOL_SIZE))
        page.wait_for("#clients", str(CLIENTS))
        assert "held by pool.size" in page.texts("#verdict")[0]
    list(visits)
    page.wait_for("#waiting", "0")
    page.wait_for("#shapes td", "insert into visits values (?)")
    for plot, tone in [("transactions", "arrived"), ("transactions", "admitted"), ("queues", "waiting")]:
        page.wait_for_plotted(plot, tone)
    for plot, tone in [("waits", "waiting"), ("pools", "admitted"), ("logins", "arrived")]:
        page.wait_for_plotted(plot, tone)


def test_cache_hits_and_an_outage_are_shown(db: Database, postgres: Postgres, page: Page) -> None:
    with repeating(db, "/* pgsluice: ttl=1h */ SELECT 1 + 1", "SELECT txid_current()"):
        page.wait_for_plotted("cache", "admitted")
        page.wait_for("#breakers b", "closed")
        postgres.stop()
        try:
            page.wait_for("#verdict strong", "Breaker open")
            page.wait_for("#breakers b", "open")
            page.wait_for_plotted("transactions", "refused")
        finally:
            postgres.start()
        page.wait_for("#verdict strong", "Flowing")


def test_names_stay_text_and_literals_and_comments_are_not_shown(db: Database, pooler: Pooler, page: Page) -> None:
    statements = [
        'SELECT 1 AS "<img src=x onerror=alert(1)>"',
        "SELECT 'hidden', E'hidden\\'', $tag$hidden$tag$, 86753091, U&'hidden' /* hidden */ -- hidden",
        "ALTER ROLE nobody PASSWORD 'hidden'",
        "SELECT length('hidden and never closed",
    ]
    with repeating(db, *statements):
        page.wait_for("#shapes td", "select ? as <img src=x onerror=alert(1)>")
        wait_until(lambda: len(page.texts("#shapes tbody tr")) == len(statements), "every shape is listed")
    assert page.texts("main img") == []
    for shown in (page.texts("body")[0], pooler.get("/status/shapes"), pooler.get("/metrics")):
        assert not any(secret in shown for secret in ("hidden", "86753091", PASSWORD))


def test_the_policy_forbids_markup_from_strings_and_other_origins(pooler: Pooler, page: Page) -> None:
    provoke = """
        const [elsewhere, done, broken] = [...arguments, []];
        document.onsecuritypolicyviolation = (event) => broken.push(event.effectiveDirective) > 1 && done(broken);
        try { document.body.innerHTML = "<b>"; } catch {}
        fetch(elsewhere).catch(() => {});
    """
    broken = page.browser.execute_async_script(provoke, f"http://localhost:{pooler.http_port}/healthz")
    assert sorted(broken) == ["connect-src", "require-trusted-types-for"]
    assert page.browser.get_log("browser") != []


def test_it_says_so_while_the_pooler_cannot_be_reached(page: Page) -> None:
    page.browser.set_network_conditions(offline=True, latency=0, throughput=0)
    try:
        page.wait_for("#verdict strong", "No answer")
    finally:
        page.browser.delete_network_conditions()
    page.wait_for("#verdict strong", "Idle")
