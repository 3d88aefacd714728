"""Reading what a watcher wrote, and the real programs that feed one: DCMTK and SeaweedFS."""

import csv
import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import httpx
import numpy as np
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from tests.support.postgres import free_port
from tests.support.review import eventually

S3_BIN = Path(__file__).parents[2] / ".venv/s3/bin"
RED, GREY = (250, 10, 10), (128, 126, 127)


def lines(out):
    with suppress(FileNotFoundError), (out / "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
    return []


def decisions(out):
    return [(line["name"], line["decision"]) for line in lines(out)]


def result(out, name):
    return json.loads((out / "results" / f"{name}.json").read_text())


def write_dicom(path, number, colour=RED, study=1, **headers):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.SecondaryCaptureImageStorage, f"1.2.{number}"
    dataset.StudyInstanceUID = f"1.3.{study}"
    dataset.PatientName, dataset.PatientID, dataset.StationName = "Doe^Jane", "P-7", "north"
    dataset.update(headers)
    pixels = np.full((16, 24, 3), colour, np.uint8)
    dataset.set_pixel_data(pixels, "RGB", 8, generate_instance_uid=False)
    dataset.save_as(path, enforce_file_format=True)
    return path


def dcmtk(program, *arguments):
    # pynetdicom installs programs of the same names, but none called dcmdump.
    dump = shutil.which("dcmdump")
    if dump is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("DCMTK is not on the PATH")
    command = [Path(dump).with_name(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=60).returncode


@contextmanager
def s3_server(folder, monkeypatch):
    """Yield a client of SeaweedFS on loopback. Every other client finds it, and nothing else."""
    program = shutil.which("weed") or shutil.which("weed", path=S3_BIN)
    if program is None:
        pytest.skip("SeaweedFS's weed is not on the PATH")
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "only-for-tests",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 16,
        "volume.max": 32,
        "s3.port.iceberg": 0,
    }
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{endpoint}/healthz").is_success

    folder.mkdir()
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(answers, 120)
            yield boto3.Session().client("s3")
        finally:
            server.kill()
