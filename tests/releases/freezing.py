"""Freezing the imported Demur as a release. `scripts/freeze-release` runs this."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import demur
from tests.releases import interface, running
from tests.releases.asking_models import ask_shipped_models, ask_stored_models
from tests.releases.carrying_on import read_and_carry_on
from tests.releases.making_database import write_database
from tests.releases.making_models import WITH_DATA, remove_large_files, write_models
from tests.releases.running import RELEASES, read_json

# Of the release, which need not be the checkout that holds this file.
SOURCE = Path(demur.__file__).parents[2]
CORRECTED = """\
# Results of this release that were wrong, and have been corrected since.
# A line holds one path as a failing test prints it, in which * stands for any text. Say why
# in a comment. The value there may then differ, but the field itself must stay.
"""


def write_stored_files(release, commit, scratch):
    store = scratch / "models"
    write_models(store, scratch / "spare", scratch)
    facts = write_database(release, scratch)
    shutil.copytree(scratch / "data", release / "data")
    # A retraining writes a report of its own.
    for bundle in store.glob(f".versions/{WITH_DATA}/*/{WITH_DATA}"):
        remove_large_files(bundle)
    shutil.copytree(store, release / "models")
    shipped = policies_in(SOURCE / "model_store")
    facts["samples"] |= copy_photographs(release, shipped)
    facts["policies"] = {"stored": policies_in(store), "shipped": shipped}
    origin = {"commit": commit, "made_in": str(scratch), "retrainable": [WITH_DATA]}
    write_json(release / "release.json", origin | facts)
    (release / "corrected.txt").write_text(CORRECTED)


def copy_photographs(release, shipped):
    """A model is asked about the sample that has its name, or else about two others."""
    samples = {file.stem: file for file in (SOURCE / "app").glob("**/samples/*.jpg")}
    chosen = {name: [name] if name in samples else ["cat", "coffee"] for name in shipped}
    for stem in set().union(*chosen.values()):
        shutil.copyfile(samples[stem], release / "inputs" / f"{stem}.jpg")
    return {name: [f"inputs/{stem}.jpg" for stem in stems] for name, stems in chosen.items()}


def policies_in(store):
    """By NAME, or by NAME@NUMBER where the name has versions."""
    folders = {f"{each.name}@{each.parent.name}": each for each in store.glob(".versions/*/*/*")}
    for folder in store.glob("[!.]*"):
        if f"{folder.name}@1" not in folders:
            folders[folder.name] = folder
    policies = {}
    for name, folder in sorted(folders.items()):
        file = folder / "thresholds.json"
        policies[name] = list(read_json(file)["policies"]) if file.exists() else ["uncalibrated"]
    return policies


def write_expected(release, scratch):
    with running.installed(release, scratch / "bundles") as installation:
        write_json(release / "expected/models.json", ask_stored_models(installation))
        shipped = ask_shipped_models(installation, SOURCE / "model_store")
        write_json(release / "expected/shipped.json", shipped)
    with running.installed(release, scratch / "database") as installation:
        running.load_database(release, installation.database)
        write_json(release / "expected/database.json", read_and_carry_on(installation))


def write_interface(release, scratch):
    """Only the newest release keeps a snapshot."""
    for earlier in RELEASES.glob("*/interface"):
        shutil.rmtree(earlier)
    with running.installed(release, scratch / "interface") as installation:
        for name, value in interface.snapshot(installation).items():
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


def main(number, commit):
    for name in [name for name in os.environ if name.startswith("DEMUR_")]:
        del os.environ[name]
    release = RELEASES / number
    with (
        tempfile.TemporaryDirectory() as folder,
        running.environment(DEMUR_DEVICE="cpu", DEMUR_THREADS=1, DEMUR_DATA_DIR=folder),
    ):
        scratch = Path(folder)
        if not release.exists():
            write_stored_files(release, commit, scratch)
        elif not (release / "release.json").exists():
            sys.exit(f"{release} is what a failed run left. Remove it first.")
        elif read_json(release / "release.json")["commit"] != commit:
            sys.exit(f"Release {number} is another commit; its release.json says which.")
        write_expected(release, scratch)
        if release == running.frozen_releases()[-1]:
            write_interface(release, scratch)
    print(f"Froze {release}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
