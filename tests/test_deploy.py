"""The files under deploy/, and the compose file, against their schemas and against the service."""

import os
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import kubernetes_validate
import psycopg
import pytest
import yaml
from typer.main import get_command

from demur.cli import app
from demur.core.settings import Settings
from demur.storage.migrations import MIGRATION_LOCK
from tests.support.postgres import free_port
from tests.support.review import eventually, ok, problem, review_of, send
from tests.support.server import DEMUR, PATIENCE, metric
from tests.support.toy import SURE

ROOT = Path(__file__).parents[1]
DEPLOYMENT = next(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))["spec"]
(CONTAINER,) = DEPLOYMENT["template"]["spec"]["containers"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_kubernetes_manifest_fits_its_schema():
    documents = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.34", strict=True)
    documents[0]["spec"]["template"]["spec"]["misspelt"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(documents[0], "1.34", strict=True)


def test_old_pods_stop_before_a_new_one_can_change_the_schema():
    assert DEPLOYMENT["strategy"] == {"type": "Recreate"}


def test_a_pod_answers_to_every_name_of_its_service(make_client):
    variables = {each["name"]: each.get("value") for each in CONTAINER["env"]}
    assert list(variables).index("NAMESPACE") < list(variables).index("DEMUR_ALLOWED_HOSTS")
    hosts = variables["DEMUR_ALLOWED_HOSTS"].replace("$(NAMESPACE)", "lab")
    client = make_client(keys="off", allowed_hosts=hosts)
    for ending in ("", ".lab", ".lab.svc", ".lab.svc.cluster.local", ".lab.svc.cluster.local."):
        ok(client.get("/v1/models", headers={"host": f"demur{ending}:8000"}))
    assert client.get("/v1/models", headers={"host": "demur.other.example"}).status_code == 400


@pytest.mark.parametrize("workers", [1, 2])
def test_a_pod_lives_through_a_migration_and_keeps_its_traffic_in_an_outage(
    store, postgres_cluster, tmp_path, workers
):
    database, port, log = postgres_cluster.new_database(), free_port(), tmp_path / "log"
    options = ("--model-store", store, "--database", database, "--port", port, "--workers", workers)

    def passes(probe):
        with suppress(httpx.TransportError):
            return client.get(CONTAINER[probe]["httpGet"]["path"]).is_success

    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))
        # The migration lasts for as long as this lock is held.
        with psycopg.connect(database) as other, log.open("w") as output:
            other.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK])
            command = [*DEMUR, "serve", *map(str, options)]
            # Only an answer that is not put on record can go out during an outage.
            variables = os.environ | {"DEMUR_AUDIT_RATE": "0", "DEMUR_LABEL_DAYS": "0"}
            server = stack.enter_context(subprocess.Popen(command, stderr=output, env=variables))
            stack.callback(server.terminate)
            eventually(lambda: "bringing the database up to date" in log.read_text(), PATIENCE)
            assert (passes("livenessProbe"), passes("startupProbe")) == (True, False)
            refusal = client.post("/v1/predict", content=SURE)
            assert (problem(refusal), refusal.headers["retry-after"]) == ((503, "not_ready"), "5")
            assert "database" in refusal.json()["detail"]
            assert "database" in client.get("/v2/health/ready").json()["error"]
        eventually(lambda: passes("startupProbe"), PATIENCE)
        if workers == 1:
            postgres_cluster.stop()
            stack.callback(postgres_cluster.start)
            eventually(lambda: client.get("/readyz").status_code == 503)
            assert (passes("livenessProbe"), passes("readinessProbe")) == (True, True)
            assert not ok(client.post("/v1/predict", content=SURE))["referral"]["refer"]


@pytest.mark.parametrize("file", ["Dockerfile", "docker-compose.yml", "deploy/kubernetes.yaml"])
def test_every_variable_is_a_setting(file):
    used = {name.lower() for name in re.findall(r"DEMUR_(\w+)", (ROOT / file).read_text())}
    assert used
    # Only the commands that call a service read a key.
    assert used - {"api_key"} <= Settings.model_fields.keys()


@pytest.mark.parametrize("service", ["demur", "demur-gpu"])
def test_compose_needs_a_key_and_its_first_start_prints_one(service, make_client, capsys):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    keys = services[service]["environment"].get("DEMUR_KEYS", "auto")
    (host,) = re.findall(r"DEMUR_HOST=(\S+)", (ROOT / "Dockerfile").read_text())
    client = make_client(host=host, keys=keys)
    assert problem(client.get("/v1/cases")) == (401, "key_required")
    (key,) = re.findall(r"Admin key: (\S+)\nSign in with it", capsys.readouterr().err)
    ok(client.get("/v1/cases", headers={"Authorization": f"Bearer {key}"}))


def test_composes_watcher_only_reads_its_folder_and_calls_a_name_that_is_answered(make_client):
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    name, *arguments = services["watcher"]["command"]
    given = get_command(app).commands[name].make_context(name, arguments).params
    assert services["watcher"]["volumes"][0].endswith(f":{given['source']}:ro")
    hosts = services["demur"]["environment"]["DEMUR_ALLOWED_HOSTS"]
    ok(make_client(keys="off", allowed_hosts=hosts).get(f"{given['url']}/v1/models"))


def test_every_alert_watches_a_metric_that_is_served(client):
    send(client, tag="site:north")
    review_of(client).writer.traffic.flush()
    eventually(lambda: review_of(client).guards.parts_of("colours"))
    (group,) = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    figures = client.get("/metrics")
    for rule in group["rules"]:
        (name,) = set(re.findall(r"demur_(\w+)", rule["expr"]))
        assert metric(figures, name) is not None, name
