"""nginx with deploy/nginx.conf, moved to loopback and to a path prefix."""

import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.postgres import free_port
from tests.support.review import eventually

CONFIGURATION = Path(__file__).parents[2] / "deploy/nginx.conf"


@contextmanager
def nginx(upstream, prefix="", *, strips=False, tls=False, without=None):
    """Yields the address under which it serves `upstream`. Lines that match `without` are cut."""
    if (program := shutil.which("nginx")) is None:
        pytest.skip("nginx is not on the PATH")
    port, text = free_port(), CONFIGURATION.read_text()
    with tempfile.TemporaryDirectory() as folder:
        rewrite = f"rewrite ^{prefix}(.*) $1 break;" if strips else ""
        changes = {without: ""} if without else {}
        if tls:
            _make_certificate(folder)
            changes |= {"listen 8080;": "", "# (?=listen |ssl_)": "", "/run/tls/": "/tmp/"}
        changes |= {
            "/tmp/": f"{folder}/",
            "resolver .*;": "",
            "listen 8080": f"listen 127.0.0.1:{port}",
            "location / ": f"location {prefix}/ ",
            "replica:8000;": f"{upstream.removeprefix('http://')}; {rewrite}",
        }
        for pattern, replacement in changes.items():
            text, count = re.subn(pattern, replacement, text)
            assert count, pattern
        (Path(folder) / "nginx.conf").write_text(text)
        options = ["-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(
            [program, *options, "-g", "daemon off; master_process off;"]
        ) as proxy:
            try:
                eventually(lambda: _listens(port))
                yield f"{'https' if tls else 'http'}://127.0.0.1:{port}{prefix}"
            finally:
                proxy.terminate()


def _make_certificate(folder):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=demur -keyout key.pem"
    subprocess.run(
        [*command.split(), "-out", "certificate.pem"], cwd=folder, check=True, capture_output=True
    )


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
