"""Freezing the checked-out code as a release. `scripts/freeze-release NAME` runs this."""

import json
import re
import shutil
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from tests.releases import interface, running
from tests.releases.making_database import write_database
from tests.releases.making_models import write_images, write_models
from tests.releases.running import RELEASES, frozen_releases, program, read_json

ROOT = RELEASES.parents[1]
CORRECTED = """\
# Results of this release that were wrong, and have been corrected since.
# A line holds one path as a failing test prints it, in which * stands for any text. Say why
# in a comment. The value there may then differ, but the field itself must stay.
"""


def freeze(release, scratch):
    if not (release / "programs").exists():
        latest = frozen_releases()[-1] / "programs"
        shutil.copytree(latest, release / "programs", ignore=shutil.ignore_patterns("__pycache__"))
    write_images(release / "images")
    (release / "photographs").mkdir()
    for file in (ROOT / "app").glob("**/samples/*.jpg"):
        shutil.copyfile(file, release / "photographs" / file.name)
    write_models(release / "models", scratch)
    facts = {
        "frozen_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "policies": {
            "stored": policies_in(release / "models"),
            "shipped": policies_in(ROOT / "model_store"),
        },
        "secrets": write_database(release, scratch),
    }
    write_json(release / "release.json", facts)
    (release / "corrected.txt").write_text(CORRECTED)
    write_answers(release, scratch)


def policies_in(store):
    return {
        folder.name: list(read_json(file)["policies"]) if file.exists() else ["uncalibrated"]
        for folder in sorted(store.iterdir())
        for file in [folder / "thresholds.json"]
    }


def write_answers(release, scratch):
    policies = read_json(release / "release.json")["policies"]
    answers = {"models": program(release, "models").run(release, policies)}
    for name in ("over_http", "in_python", "commands"):
        (folder := scratch / name).mkdir()
        database = f"sqlite:///{folder / 'cases.sqlite3'}"
        running.load_database(release, database)
        with running.service(release, database, folder) as service:
            answers[name] = program(release, name).run(service)
            if name == "over_http":
                answers["metrics"] = interface.metrics(running.scrape(service, "/metrics").text)
                openapi = running.scrape(service, "/openapi.json").json()
    for name, value in answers.items():
        write_json(release / "answers" / f"{name}.json", value)
    schemas = {"openapi": openapi, "flags": interface.commands(), "settings": interface.settings()}
    for name, value in schemas.items():
        write_json(release / "interface" / f"{name}.json", value)


def write_json(file, value):
    file.parent.mkdir(exist_ok=True)
    file.write_text(laid_out(value) + "\n", encoding="utf-8")


def laid_out(value, indent=""):
    """JSON with each small object on a line of its own, which is short and can be searched."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= 400 or not isinstance(value, dict | list):
        return text
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + laid_out(item, inner) for item in value) + f"\n{indent}]"
    lines = [f"{inner}{laid_out(key)}: {laid_out(item, inner)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main(arguments):
    if len(arguments) != 1 or not re.fullmatch(r"[A-Za-z0-9_-]+", arguments[0]):
        sys.exit("Usage: scripts/freeze-release NAME, with letters, digits, '-' and '_' in NAME.")
    release = RELEASES / arguments[0]
    if any(path.name != "programs" for path in release.glob("*")):
        sys.exit(f"{release} holds more than programs/. A frozen release is never made again.")
    with tempfile.TemporaryDirectory() as scratch:
        freeze(release, Path(scratch))
    print(f"Froze {release}.")


if __name__ == "__main__":
    main(sys.argv[1:])
