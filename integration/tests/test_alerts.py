"""The alert rules in config/prometheus, and the metrics that they and the status page rely on."""

import os
import re
import subprocess
from pathlib import Path

import psycopg
import pytest
import yaml

from harness.database import Database
from harness.pooler import POOL_SIZE, Pooler
from harness.waiting import wait_until

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "config/prometheus"
RULES = [rule for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"] for rule in group["rules"]]


@pytest.fixture
def target() -> str:
    return "primary"


@pytest.fixture
def pooler_settings() -> str:
    return f"""
max_clients: {POOL_SIZE + 1}
admission: {{transactions: {{rate: 1000}}}}
classes: [{{name: hasty, max_wait: 50ms}}]
"""


@pytest.fixture
def exported(db: Database, pooler: Pooler) -> dict[str, set[str]]:
    """Each metric's labels, after the events whose series appear only with the first one."""
    with db.connect(autocommit=True) as waiter:
        holders = [db.connect() for _ in range(POOL_SIZE)]
        holders[0].execute("SELECT pg_advisory_lock(1)")
        holders[0].commit()
        for holder in holders:
            holder.execute("SELECT txid_current()")
        with pytest.raises(psycopg.OperationalError, match="too many"):
            db.connect()
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            waiter.execute("/* pgsluice: class=hasty */ SELECT txid_current()")
        for holder in holders:
            holder.close()
    wait_until(lambda: "pgsluice_breaker_state" in pooler.get("/metrics"), "the server is watched")
    series = re.findall(r"^(\w+)(?:{(.*)})? \S+$", pooler.get("/metrics"), re.MULTILINE)
    return {name: set(re.findall(r'(\w+)="', labels)) for name, labels in series}


@pytest.mark.parametrize("command", ["check config --lint-fatal prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_is_content(command: str) -> None:
    subprocess.run([Path(os.environ["INTEGRATION_DIR"]) / "promtool", *command.split()], cwd=FOLDER, check=True)


def test_every_alert_is_seen_to_fire() -> None:
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_alerts_use_only_metrics_and_labels_that_are_exported(exported: dict[str, set[str]]) -> None:
    expressions = "\n".join(rule["expr"] for rule in RULES)
    uses = re.findall(r"by \(([^)]*)\) \((?:rate\()?(pgsluice_\w+)(?:{(\w+))?", expressions)
    assert len(uses) == expressions.count("pgsluice_"), "a rule has a form that this test cannot read"
    for grouping, name, matched in uses:
        assert {*grouping.split(", "), matched} - {"instance", ""} <= exported[name], name


def test_the_status_page_reads_only_metrics_that_are_exported(exported: dict[str, set[str]]) -> None:
    script = (ROOT / "src/admin/status/figures.js").read_text()
    names = {f"pgsluice_{name}" for name in re.findall(r'(?:rate|sum|series|commonest)\("(\w+)"', script)}
    assert len(names) > 20
    assert names - exported.keys() == set()
