"""Ray Serve and Ray Data, on a real local cluster with PostgreSQL."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from PIL import Image

import demur
from tests.support import data, ray_cluster
from tests.support.postgres import free_port
from tests.support.ray_cluster import PATIENCE
from tests.support.review import WEBHOOK_SECRET, answer, eventually, ok, receiving
from tests.support.server import DEMUR, metric
from tests.support.tasks import SURE_MASK, mask_bundle, square_mask
from tests.support.toy import SURE, UNSURE

ROOT = Path(__file__).parents[3]
KEY = "k" * 32

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.cluster() as cluster:
        yield cluster


def test_ray_data_prints_what_one_process_does(cluster, store, tmp_path, capsys, monkeypatch):
    folder = data.write_colours(tmp_path / "images", 600)
    (folder / os.fsdecode(b"caf\xe9.png")).write_bytes(b"junk")
    monkeypatch.chdir(tmp_path)
    command = ["predict", "images", "--model", "store/colours", "--format", "jsonl"]
    assert "1 of 601" in data.demur(*command)
    spread = subprocess.run(
        [*DEMUR, *command, "--ray", cluster.address, "--ray-gpus", "0.25", "--device", "cpu"],
        env=cluster.variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert "Error: 1 of 601" in spread.stderr, spread.stderr
    lines = zip(capsys.readouterr().out.splitlines(), spread.stdout.splitlines(), strict=True)
    for expected, found in (map(json.loads, pair) for pair in lines):
        assert (found["file"], found.get("error")) == (expected["file"], expected.get("error"))
        if "error" not in found:
            assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
            assert found["referral"]["reasons"] == expected["referral"]["reasons"]


def test_ray_data_brings_back_masks(cluster, tmp_path):
    mask_bundle(tmp_path / "cells")
    (tmp_path / "a.png").write_bytes(SURE_MASK)
    command = ["predict", "a.png", "--model", "./cells", "--out", "out", "--ray", cluster.address]
    subprocess.run(
        [*DEMUR, *command], cwd=tmp_path, env=cluster.variables, timeout=PATIENCE, check=True
    )
    assert (np.asarray(Image.open(tmp_path / "out/a_mask.png")) == square_mask()).all()


@pytest.fixture
def deployed(cluster, store, postgres_cluster, tmp_path):
    """The example config on an empty database, with two replicas that share one notional GPU."""
    (tmp_path / "key").write_text(KEY)
    config = yaml.safe_load((ROOT / "deploy/ray-serve.yaml").read_text())
    config["http_options"]["port"] = port = free_port()
    (application,) = config["applications"]
    (deployment,) = application["deployments"]
    deployment["ray_actor_options"] = {"num_cpus": 0.25, "num_gpus": 0.25}
    deployment["autoscaling_config"]["max_replicas"] = 2
    deployment["health_check_period_s"] = 1
    with receiving() as receiver:
        application["args"] |= {
            "model_store": str(store),
            "device": "cpu",
            "database": postgres_cluster.new_database(),
            "admin_key_file": str(tmp_path / "key"),
            "audit_rate": 0,
            "webhook_url": receiver.url,
            "webhook_secret": WEBHOOK_SECRET,
        }
        with (
            subprocess.Popen(
                [
                    sys.executable,
                    ROOT / "tests/support/ray_driver.py",
                    cluster.address,
                    json.dumps(config),
                ],
                env=cluster.variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            ) as driver,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}",
                headers={"Authorization": f"Bearer {KEY}"},
                timeout=PATIENCE,
            ) as plain,
        ):

            def replicas():
                print(file=driver.stdin, flush=True)
                return json.loads(driver.stdout.readline())

            eventually(lambda: len(replicas()) == 2 and plain.get("/readyz").is_success, PATIENCE)
            yield plain, replicas, receiver


def test_two_replicas_act_as_one_service_and_one_may_die(deployed, store):
    plain, replicas, receiver = deployed
    local, enough = demur.load(store / "colours"), threading.Event()
    assert httpx.get(plain.base_url.join("/v1/models")).status_code == 401
    assert plain.get("/static/base.css").is_success

    with demur.Client(str(plain.base_url), KEY) as client, ThreadPoolExecutor(6) as pool:
        images = [SURE] * 10 + [UNSURE] * 90
        results = list(pool.map(client.predict, images))
        for image, result in zip(images, results, strict=True):
            expected = local.predict(image)
            assert result.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
            assert result.referral.reasons == expected.referral.reasons

        counted = {}

        def both_scraped():
            found = plain.get("/metrics")
            counted[found.text.split('replica="')[1].split('"')[0]] = metric(found, "images_total")
            return len(counted) == 2

        eventually(both_scraped)
        assert all(counted.values())
        assert sum(counted.values()) == 100

        def drift():
            return ok(plain.get("/v1/stats"))["policies"][0]["drift"]

        eventually(lambda: drift()["images"] == 100)
        cases = [result.referral.case for result in results[10:]]
        list(pool.map(lambda case: ok(answer(plain, case, "red")), cases[:20]))
        eventually(lambda: ok(plain.get("/v1/stats"))["webhook"]["waiting"] == 0)
        kinds = Counter(message["type"].partition(".")[0] for message in receiver.messages)
        assert kinds == {"case": 20, "drift": len(drift()["alarms"])}
        assert drift()["alarm"]

        def keep_sending():
            while not enough.is_set():
                cases.append(client.predict(UNSURE).referral.case)

        senders = [pool.submit(keep_sending) for _ in range(6)]
        try:
            eventually(lambda: len(cases) > 120)
            os.kill(victim := replicas()[0], signal.SIGKILL)
            eventually(lambda: len(cases) > 200, PATIENCE)
        finally:
            enough.set()
        assert [sender.result() for sender in senders] == [None] * 6

    stored = ok(plain.get("/v1/cases", params={"limit": 500}))["items"]
    assert sorted(case["id"] for case in stored) == sorted(cases)
    eventually(lambda: len(set(replicas()) - {victim}) == 2, PATIENCE)
