"""The JSON Schema of the settings, as an editor would use it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft7Validator(json.loads((ROOT / "config/pgsluice.schema.json").read_text()))


def problems(text: str) -> list[str]:
    return [error.message for error in VALIDATOR.iter_errors(yaml.safe_load(text))]


def test_the_schema_is_well_formed() -> None:
    Draft7Validator.check_schema(VALIDATOR.schema)


@pytest.mark.parametrize("name", ["pgsluice.yaml", "job-queue.yaml", "../packaging/pgsluice.yaml"])
def test_an_example_is_valid(name: str) -> None:
    assert problems((ROOT / "config" / name).read_text()) == []


def test_an_import_is_valid() -> None:
    command = [os.environ["PGSLUICE_BIN"], "import", ROOT / "tests/pooler/import/zalando.ini"]
    assert problems(subprocess.run(command, capture_output=True, check=True, text=True).stdout) == []


@pytest.mark.parametrize("mistake", ["pool: {sise: 3}", "pool: {mode: fast}", "pool: {size: 0}", "shutdown_grace: 5"])
def test_a_mistake_is_caught(mistake: str) -> None:
    assert problems("databases: {app: {host: db}}\n" + mistake)
