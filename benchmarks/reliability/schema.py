"""Usage: python -m benchmarks.reliability.schema [EXAMPLES]

Runs schemathesis over the OpenAPI schema of a server on loopback, and fails on any 5xx.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support.review import send_many
from tests.support.server import serving
from tests.support.toy import UNSURE, toy_bundle

# Most requests name things that exist, or they would all end at a 404.
CONFIG = """
[dictionaries]
names = {{ values = ["colours"] }}
versions = {{ values = ["{version}"] }}
cases = {{ values = {cases} }}

[parameters]
"path.name" = {{ dictionary = "names", probability = 0.7 }}
"path.version" = {{ dictionary = "versions", probability = 0.7 }}
"path.id" = {{ dictionary = "cases", probability = 0.7 }}
"""


def main(examples="50"):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bundle = toy_bundle(folder / "colours")
        with serving("--model-store", bundle.folder) as server:
            with httpx.Client(base_url=server.url) as client:
                cases = send_many(client, [UNSURE] * 100, group="colours")
            config = CONFIG.format(version=bundle.version, cases=cases)
            (folder / "schemathesis.toml").write_text(config)
            options = f"--checks not_a_server_error --seed 0 --max-examples {examples} --no-color"
            options += " --phases examples,coverage,fuzzing --suppress-health-check all"
            program = Path(sys.executable).with_name("schemathesis")
            command = [program, "run", f"{server.url}/openapi.json", *options.split()]
            return subprocess.run(command, cwd=folder).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
