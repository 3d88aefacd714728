"""The files under deploy/, and the compose file, against their schemas and against the service."""

import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from demur.settings import Settings
from tests.support.review import ok, problem, review_of, send
from tests.support.server import metric

ROOT = Path(__file__).parents[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_kubernetes_manifest_fits_its_schema():
    documents = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.34", strict=True)
    documents[0]["spec"]["template"]["spec"]["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents[0], "1.34", strict=True)


@pytest.mark.parametrize("file", ["Dockerfile", "docker-compose.yml", "deploy/kubernetes.yaml"])
def test_every_variable_is_a_setting(file):
    used = {name.lower() for name in re.findall(r"DEMUR_(\w+)", (ROOT / file).read_text())}
    assert used
    assert used <= Settings.model_fields.keys()


@pytest.mark.parametrize("service", ["demur", "demur-gpu"])
def test_compose_needs_a_key_and_its_first_start_prints_one(service, make_client, capsys):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    keys = services[service]["environment"].get("DEMUR_KEYS", "auto")
    (host,) = re.findall(r"DEMUR_HOST=(\S+)", (ROOT / "Dockerfile").read_text())
    client = make_client(host=host, keys=keys)
    assert problem(client.get("/v1/cases")) == (401, "key_required")
    (key,) = re.findall(r"Admin key: (\S+)\nSign in with it", capsys.readouterr().err)
    ok(client.get("/v1/cases", headers={"Authorization": f"Bearer {key}"}))


def test_every_alert_watches_a_metric_that_is_served(client):
    send(client)
    review_of(client).writer.traffic.flush()
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    figures = client.get("/metrics")
    for rule in group["rules"]:
        (name,) = set(re.findall(r"demur_(\w+)", rule["expr"]))
        assert metric(figures, name) is not None, name
