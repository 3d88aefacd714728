"""Writing bundles. They are built in a staging folder, and appear only when whole."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundles import FAMILIARITY, MANIFEST, REFERENCE, THRESHOLDS, Bundle, Manifest, Thresholds
from demur.core.costs import Costs
from demur.core.errors import BundleError, OptionError
from demur.core.files import draft_folder, write_atomically
from demur.core.policy import Policy
from demur.core.settings import read_settings
from demur.runtime.draws import open_draws
from demur.runtime.draws.reference import probe, reference_draws, reference_file


def refuse_to_overwrite(out: Path) -> None:
    if (out / MANIFEST).exists():
        raise OptionError(f"{out} already holds a bundle; choose another folder, or delete it.")
    if out.exists() and not out.is_dir():
        raise OptionError(f"{out} is a file, not a folder.")


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Yield an empty folder with the name of `out`, and move its files there on success."""
    refuse_to_overwrite(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with draft_folder(out if out.exists() else out.parent) as draft:
        folder = draft / out.name
        folder.mkdir()
        yield folder
        if not out.exists():
            folder.rename(out)
            return
        (out / THRESHOLDS).unlink(missing_ok=True)
        for file in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST):
            file.replace(out / file.name)


def write_bundle(folder: Path, files: Mapping[str, bytes], **fields: Any) -> Bundle:
    """Write the files that serving reads, then the manifest that lists them."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = Manifest(files=hashes, **fields)
    for name, content in files.items():
        write_atomically(folder / name, content)
    write_atomically(folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")
    return Bundle.open(folder)


def add_file(bundle: Bundle, name: str, content: bytes) -> Bundle:
    files = {listed: bundle.read(listed) for listed in bundle.manifest.files} | {name: content}
    return write_bundle(bundle.folder, files, **bundle.manifest.model_dump(exclude={"files"}))


def with_fields(bundle: Bundle, **changes: Any) -> Bundle:
    """Change fields of the manifest that have no part in its draws."""
    manifest = Manifest(**bundle.manifest.model_dump() | changes)
    write_atomically(bundle.folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")
    return Bundle.open(bundle.folder)


def rewrite(bundle: Bundle, folder: Path, graphs: Mapping[str, bytes], **changes: Any) -> Bundle:
    """Write the model to `folder`, which may be its own, with other graphs or manifest fields.

    Its draws then differ, so it gets a new reference, and the policies are not copied.
    """
    files = {name: bundle.read(name) for name in bundle.manifest.files if name != REFERENCE}
    fields = bundle.manifest.model_dump(exclude={"files"}) | changes
    return add_reference(write_bundle(folder, files | dict(graphs), **fields))


def reopen(bundle: Bundle) -> Bundle:
    """The bundle with the policies that it has now, if its folder still holds the same model."""
    current = Bundle.open(bundle.folder)
    if current.manifest != bundle.manifest:
        raise BundleError(
            f"The model in {bundle.folder} was replaced meanwhile, so nothing was stored. "
            "Calibrate it again."
        )
    return current


def add_policies(
    bundle: Bundle,
    policies: Mapping[str, Policy],
    default: str | None = None,
    costs: Mapping[str, Costs] | None = None,
) -> Bundle:
    """Add or replace policies. The first that a bundle gets is its default unless one is named.

    Name one that has no limit on error only if the owner asked for that.
    """
    # Read again, since fitting takes minutes and another run may have added its own meanwhile.
    bundle = reopen(bundle)
    stored = {name: each for name, each in bundle.policies.items() if each.rule != "none"}
    stored |= policies
    for name, policy in policies.items():
        if policy.prices:
            # The last prices are the bundle's.
            stored[name] = stored.pop(name)
    was_asked_for = bundle.default_was_asked_for
    if default:
        chosen = stored[default]
        was_asked_for = chosen.rule not in ("risk", "none") and not chosen.guarantee
    else:
        default = bundle.default_policy if bundle.default_policy in stored else next(iter(policies))
    thresholds = Thresholds(
        model_version=bundle.version,
        samples=bundle.manifest.samples,
        familiarity=bundle.manifest.files.get(FAMILIARITY),
        default=default,
        default_was_asked_for=was_asked_for,
        policies=stored,
        costs={**bundle.costs, **(costs or {})},
    )
    write_atomically(bundle.folder / THRESHOLDS, thresholds.model_dump_json(indent=2) + "\n")
    return Bundle.open(bundle.folder)


def copy_files(bundle: Bundle, folder: Path) -> Bundle:
    for file in bundle.folder.iterdir():
        if file.is_file() and not file.name.startswith("."):
            shutil.copyfile(file, folder / file.name)
    return Bundle.open(folder)


def add_reference(bundle: Bundle) -> Bundle:
    """Record the bundle's first draws on a CPU, which every device must then reproduce."""
    source, kept = open_draws(bundle, read_settings(device="cpu")), reference_draws(bundle.manifest)
    outputs = source.begin(probe(bundle)).draw(np.arange(1), 0, kept[-1] + 1)[0, kept]
    del source  # It holds the weights, which `add_file` is about to read again.
    return add_file(bundle, REFERENCE, reference_file(outputs))
