"""`MODEL_CARD.md`: what a model was made from, how it did, and where it stops."""

import re
from collections.abc import Mapping, Sequence

from demur.bundles import Bundle
from demur_training.data import Split
from demur_training.reports.metrics import NO_TEST, Metrics
from demur_training.reports.summary import part_rows, status_words

LIMITS = """\
## Limits

- It gives an answer for any image. A referral is the only sign that none fits.
- Promises hold for images drawn like the calibration images. They do not cover another camera, \
site or mix of classes, images made to deceive, or any class on its own unless they name it.
- "Wrong" is judged by the data's labels, and labels have errors too.
"""


def _text(name: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|#])", r"\\\1", name)


def _opening(bundle: Bundle) -> str:
    manifest, takes = bundle.manifest, "It runs elsewhere, and Demur is sent its probabilities."
    if manifest.takes_images:
        form = manifest.preprocessing
        draws = f"{manifest.samples} draws" if manifest.samples > 1 else "no draws"
        counts = {"views": len(manifest.views), "networks": len(manifest.members)}
        sources = [f"{count} {kind}" for kind, count in counts.items() if count > 1]
        if sources:
            draws += f", from {' and '.join(sources)}"
        size = f"{'up to ' if form.free_shape else ''}{form.width} by {form.height} pixels"
        size = f"any size, in tiles of {size}," if form.tiled else f"{size} (resize: {form.resize})"
        colour = "RGB" if form.colour == "rgb" else "grey"
        takes = f"It takes {colour} images of {size} and makes {draws}."
    if manifest.cascade:
        form = manifest.cascade.second.preprocessing
        takes += f" Hard images also get a second model, at {form.width} by {form.height} pixels."
    classes = f"Classes: {', '.join(map(_text, manifest.classes))}. " if manifest.classes else ""
    wrong = manifest.open_task().wrong_means
    return f"# {_text(bundle.name)}\n\nVersion {bundle.version}. {takes}\n\n{classes}{wrong}\n"


def exported_card(bundle: Bundle, network: str, difference: float) -> str:
    return (
        f"{_opening(bundle)}\nExported from a PyTorch `{network}`, which it matched to "
        f"{difference:.1e} in probability. `demur evaluate` measures it.\n\n{LIMITS}"
    )


def trained_card(
    bundle: Bundle,
    metrics: Metrics,
    data: str,
    sizes: Mapping[Split, int],
    command: str,
    difference: float,
    trained_on_noise: bool,
    origin: str | None,
) -> str:
    noise = "- Training added noise to some images, so mild noise is no unseen shift for it.\n"
    start = f"It was not trained from scratch: it started from {origin}.\n\n" if origin else ""
    return (
        f"{_opening(bundle)}\n## Data\n\n{_text(data)}. {_splits(sizes)}\n\n{start}"
        f"## Command\n\n    {command}\n\n"
        f"The exported graphs matched torch to {difference:.1e} in probability.\n\n"
        f"{_figures(metrics)}{LIMITS}{noise if trained_on_noise else ''}"
    )


def imported_card(
    bundle: Bundle,
    origin: str,
    notes: Sequence[str],
    metrics: Metrics | None = None,
    sizes: Mapping[Split, int] | None = None,
) -> str:
    draws = f", with `--draws {bundle.manifest.method}`" if bundle.manifest.method else ""
    draws = "" if bundle.manifest.cascade else draws
    assumed = "".join(f"- {_text(note)}\n" for note in notes)
    measured = f"## Data\n\n{_splits(sizes)}\n\n{_figures(metrics)}" if metrics and sizes else ""
    return (
        f"{_opening(bundle)}\n## Origin\n\nImported from {_text(origin)}{draws}."
        f"\n\n{assumed}\n{measured}{LIMITS}"
        "- Demur does not know which images this model learned from. Promises hold only if none "
        "of them was among the calibration images.\n"
    )


def tuned_card(bundle: Bundle, earlier_card: str, command: str, metrics: Metrics) -> str:
    """The card of the bundle that this one was copied from, with what has changed since."""
    sections = re.findall(r"(?ms)^## .*?(?=^## |\Z)", earlier_card)
    limits = "".join(each for each in sections if each.startswith("## Limits")) or LIMITS
    renewed = ("## Figures", "## Limits")
    return (
        f"{_opening(bundle)}\n{''.join(each for each in sections if not each.startswith(renewed))}"
        f"## Changed\n\nThis copy and its policies are from:\n\n    {command}\n\n"
        f"{_figures(metrics)}{limits}"
    )


def _splits(sizes: Mapping[Split, int]) -> str:
    parts = [f"{count:,} {split.name.lower()}" for split, count in sizes.items() if count]
    return f"Images by split: {', '.join(parts)}."


def _figures(metrics: Metrics) -> str:
    def percent(value: float | None) -> str:
        return "n/a" if value is None else f"{value:.2%}"

    policies = "".join(
        f"| `{name}`{' (default)' if name == metrics.default_policy else ''} | "
        f"{percent(outcome.accepted)} | {percent(outcome.error_among_accepted)} | "
        f"{status_words(outcome)} |\n"
        for name, outcome in metrics.policies.items()
    )
    parts = "".join(
        f"| `{name}` | {_text(tags)} | {part.images:,} | {percent(part.accepted)} | "
        f"{percent(part.error_among_accepted)} | {words} |\n"
        for name, tags, part, words in part_rows(metrics)
    )
    by_tag = (
        "| Policy | Tags | Images | Accepted | Error among accepted | Promise |\n"
        f"|---|---|---|---|---|---|\n{parts}\n"
    )
    split = "calibration" if NO_TEST in metrics.notes else "test"
    overall = ", ".join(f"{name} {value}" for name, value in metrics.overall.items())
    return (
        f"## Figures\n\nOn the {metrics.images:,} {split} images, through the served path: "
        f"{overall}. `report.html` has the rest.\n\n"
        f"| Policy | Accepted | Error among accepted | Promise |\n|---|---|---|---|\n{policies}\n"
        f"{by_tag if parts else ''}"
    )
