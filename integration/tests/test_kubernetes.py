"""The manifests in config/kubernetes: valid, consistent with their own settings, and accepted by pgsluice."""

import os
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from harness.database import Database
from harness.postgres import PASSWORD

FOLDER = Path(__file__).parents[2] / "config/kubernetes"
OLDEST, NEWEST = "1.29", "1.37"


@pytest.fixture(params=sorted(path.name for path in FOLDER.iterdir()))
def resources(request: pytest.FixtureRequest) -> list[dict]:
    return list(yaml.safe_load_all((FOLDER / request.param).read_text()))


def of_kind(resources: list[dict], kind: str) -> list[dict]:
    return [resource for resource in resources if resource["kind"] == kind]


def settings_in(resources: list[dict]) -> dict:
    [config_map] = of_kind(resources, "ConfigMap")
    return yaml.safe_load(config_map["data"]["pgsluice.yaml"])


def pod_in(resources: list[dict]) -> dict:
    [deployment] = of_kind(resources, "Deployment")
    return deployment["spec"]["template"]


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_every_resource_fits_the_schema_and_a_misspelt_key_does_not(resources: list[dict], version: str) -> None:
    for resource in resources:
        kubernetes_validate.validate(resource, version, strict=True)
    pod_in(resources)["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(of_kind(resources, "Deployment")[0], version, strict=True)


def test_a_pod_is_given_time_to_drain(resources: list[dict]) -> None:
    settings = settings_in(resources)
    needed = sum(int(settings[key].removesuffix("s")) for key in ("shutdown_delay", "shutdown_grace"))
    assert pod_in(resources)["spec"]["terminationGracePeriodSeconds"] > needed


def test_services_select_the_pods_and_peers_name_a_headless_one(resources: list[dict]) -> None:
    services, labels = of_kind(resources, "Service"), pod_in(resources)["metadata"]["labels"]
    assert all(service["spec"]["selector"] == labels for service in services)
    headless = [f"{each['metadata']['name']}:6432" for each in services if each["spec"].get("clusterIP") == "None"]
    assert settings_in(resources)["fleet"].get("peers", []) == headless


def test_pgsluice_accepts_the_settings(resources: list[dict], direct: Database, tmp_path: Path) -> None:
    # Only what names the cluster's hosts and files is replaced.
    settings = settings_in(resources)
    settings["databases"]["app"] |= {"host": "127.0.0.1", "port": direct.port, "dbname": direct.name}
    settings["fleet"]["peers"] = [f"127.0.0.1:{direct.port}" for _ in settings["fleet"].get("peers", [])]
    settings["users"]["app"]["password_file"] = str(tmp_path / "password")
    (tmp_path / "password").write_text(PASSWORD)
    (tmp_path / "pgsluice.yaml").write_text(yaml.safe_dump(settings))
    assert "logged in" in direct.run(os.environ["PGSLUICE_BIN"], "check", "--config", tmp_path / "pgsluice.yaml")
