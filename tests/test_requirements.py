"""The lists of requirements, against each other and against what the code imports."""

import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from inspect import signature
from pathlib import Path

import psycopg
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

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
        "import sys; before = set(sys.modules); import demur;"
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


def test_a_library_whose_private_parts_are_used_has_an_upper_bound():
    wanted = listed(PROJECT["dependencies"])
    for name in ("pillow", "psycopg", "starlette", "uvicorn"):
        assert "<" in {bound.operator for bound in wanted[name].specifier}, name


def test_psycopgs_wait_takes_what_its_override_passes_on():
    def arguments(method):
        return [(each.name, each.default) for each in signature(method).parameters.values()]

    assert arguments(psycopg.Connection.wait) == arguments(postgres._Connection.wait)
