"""Writing a bundle whose draws come from several networks or several views."""

from collections.abc import Sequence
from pathlib import Path

from demur.core.bundles import FORMAT_VERSION, REFERENCE, Bundle, View, member_file
from demur_training.make.references import add_reference
from demur_training.writing import write_bundle


def join_members(first: Bundle, others: Sequence[Bundle]) -> Bundle:
    """Add single networks to the one in `first`'s folder. They share its classes and pixels."""
    if not others:
        return first
    graphs = {
        member_file(name, number): other.read(name)
        for number, other in enumerate(others, start=1)
        for name in other.manifest.model_files
    }
    manifests = [bundle.manifest for bundle in (first, *others)]
    methods = dict.fromkeys(manifest.method for manifest in manifests if manifest.method)
    return _rewrite(
        first,
        first.folder,
        graphs,
        further_members=tuple(manifest.members[0] for manifest in manifests[1:]),
        method=" and ".join(methods) or None,
        samples=max(manifest.samples for manifest in manifests),
    )


def with_views(bundle: Bundle, views: Sequence[View], folder: Path) -> Bundle:
    """Write the model to `folder`, which may be its own, with these views in place of its own."""
    return _rewrite(bundle, folder, {}, further_views=tuple(views[1:]))


def _rewrite(bundle: Bundle, folder: Path, graphs: dict[str, bytes], **changes: object) -> Bundle:
    changed = bundle.manifest.model_copy(update=changes | {"format_version": FORMAT_VERSION})
    passes = len(changed.members) * len(changed.views)
    # Without noise, a pass has just one answer to give.
    samples = passes if changed.method == "none" else max(changed.samples, passes)
    files = {name: bundle.read(name) for name in bundle.manifest.files if name != REFERENCE}
    fields = changed.model_dump(exclude={"files"}) | {"samples": samples}
    return add_reference(write_bundle(folder, files | graphs, **fields))
