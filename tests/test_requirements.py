"""The lists of requirements, against each other and against what the code imports."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from inspect import signature
from pathlib import Path

import psycopg
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu import kit
from demur.storage import postgres

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def listed(lines):
    found = (Requirement(line) for line in lines if line and not line.startswith("#"))
    return {canonicalize_name(requirement.name): requirement for requirement in found}


def with_dependencies(requirement, seen):
    """Add its name to `seen`, and those of all that it needs, as far as they are installed."""
    seen.add(canonicalize_name(requirement.name))
    try:
        needs = listed(requires(requirement.name) or ())
    except PackageNotFoundError:
        return
    for name, need in needs.items():
        extras = requirement.extras or {""}
        wanted = not need.marker or any(need.marker.evaluate({"extra": each}) for each in extras)
        if wanted and name not in seen:
            with_dependencies(need, seen)


def test_all_that_the_images_install_is_pinned_within_its_bounds():
    pins = listed((ROOT / "constraints.txt").read_text().splitlines())
    extras = PROJECT["optional-dependencies"]
    for name, wanted in listed(
        PROJECT["dependencies"] + extras["gpu"] + extras["dicom"] + extras["oidc"]
    ).items():
        assert next(iter(pins[name].specifier)).version in wanted.specifier
    (gpu,) = listed(extras["gpu"]).values()
    with_dependencies(gpu, needed := set())
    assert needed <= pins.keys()


def test_the_benchmarks_environment_has_all_that_a_model_imports():
    program = (
        "import sys; before = set(sys.modules); import demur.monitor.guard.guards;"
        "demur.load('cifar10').predict('app/demur/web/static/samples/cat.jpg');"
        "print(*(name for name in sys.modules.keys() - before if '.' not in name))"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    owners, installed = packages_distributions(), {"demur"}
    for requirement in listed((ROOT / "benchmarks/peers.txt").read_text().splitlines()).values():
        with_dependencies(requirement, installed)
    imported = {canonicalize_name(owners[name][0]) for name in modules if name in owners}
    assert "onnx" in imported
    # Libraries also import optional packages that happen to be there, so only Demur's own count.
    assert imported & listed(PROJECT["dependencies"]).keys() <= installed


AS_IN_THE_KIT = """
import sys, sysconfig
from importlib.machinery import PathFinder
from pathlib import Path
from benchmarks.gpu.kit import is_unused

site = Path(sysconfig.get_path("purelib"))

class OnlyTheKit:
    def find_spec(name, path=None, target=None):
        file = Path(getattr(PathFinder.find_spec(name, path), "origin", None) or "")
        if file.is_relative_to(site):
            if is_unused(file.relative_to(site)) or name in sys.argv[1:]:
                raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, OnlyTheKit)
import demur.cli, demur.http.app, demur.http.server, demur.storage.migrations
import demur_training.make.finishing, demur_training.tasks.classification.report
demur.load("cifar10").predict("app/demur/web/static/samples/cat.jpg")
demur.tables.decode("labels.csv", b"file,label", None)
"""


def test_the_gpu_kit_has_all_that_the_service_imports():
    packed = {"demur"}
    for requirement in listed([*PROJECT["dependencies"], *kit.FURTHER_PACKAGES]).values():
        with_dependencies(requirement, packed)
    owners = packages_distributions().items()
    absent = [
        module for module, names in owners if packed.isdisjoint(map(canonicalize_name, names))
    ]
    assert "torch" in absent
    subprocess.run([sys.executable, "-c", AS_IN_THE_KIT, *absent], cwd=ROOT, check=True)
    assert listed(PROJECT["optional-dependencies"]["train"]).keys() - packed == {"torch"}


@pytest.mark.skipif(not shutil.which("xz"), reason="it needs xz")
def test_a_gpu_kit_that_is_too_large_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(kit, "MOST_BYTES", 2**10)
    folder = tmp_path / "kit"
    folder.mkdir()
    (folder / "noise").write_bytes(os.urandom(2**11))
    with pytest.raises(SystemExit, match="must stay under"):
        kit.pack(folder, tmp_path / "out.tar.xz")
    assert not (tmp_path / "out.tar.xz").exists()


def test_a_library_whose_private_parts_are_used_has_an_upper_bound():
    wanted = listed(PROJECT["dependencies"])
    for name in ("pillow", "psycopg", "starlette", "uvicorn"):
        assert "<" in {bound.operator for bound in wanted[name].specifier}, name


def test_psycopgs_wait_takes_what_its_override_passes_on():
    def arguments(method):
        return [(each.name, each.default) for each in signature(method).parameters.values()]

    assert arguments(psycopg.Connection.wait) == arguments(postgres._Connection.wait)
