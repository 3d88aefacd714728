"""A throw-away Ray cluster on loopback, which contacts nothing else."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.postgres import free_port
from tests.support.review import eventually

PATIENCE = 240


@dataclass
class Cluster:
    address: str
    variables: dict[str, str]


@contextmanager
def cluster():
    # A short path, since Ray puts sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # Without this file the head asks the clouds' metadata addresses where it is running, even
        # with usage statistics off.
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = os.environ | {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # On any system, this keeps Ray from swapping 127.0.0.1 for the machine's address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_worker_prestart": "0",
        }
        port, log = free_port(), Path(folder) / "log"
        options = (
            f"start --head --block --node-ip-address 127.0.0.1 --port {port} --num-cpus 2 "
            "--num-gpus 1 --object-store-memory 100000000 --include-dashboard false "
            f"--disable-usage-stats --no-monitor --ray-client-server-port {free_port()} "
            f"--dashboard-agent-listen-port {free_port()}"
        )
        with log.open("w") as output:
            head = subprocess.Popen(
                [sys.executable, "-u", "-m", "ray.scripts.scripts", *options.split()],
                env=variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            eventually(lambda: head.poll() or "runtime started" in log.read_text(), PATIENCE)
            assert head.poll() is None, log.read_text()
            yield Cluster(f"127.0.0.1:{port}", variables)
        finally:
            # Ray's workers end with the processes of this group.
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)
            head.wait()
