"""`demur evaluate` and `demur compare`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import REPORT
from demur.cli.data_options import ONE, reads_data
from demur.cli.options import (
    BundleArgument,
    DeviceOption,
    ModelStoreOption,
    NoImagesOption,
    SkipUnreadableOption,
    SweepImagesOption,
)
from demur.core.settings import Settings, read_settings
from demur.models.discovery import find_bundle

if TYPE_CHECKING:
    from demur_training.data import DataRequest

OutOption = Annotated[
    Path, Option(metavar="DIR", help="For report.html, metrics.json and predictions.csv.")
]


@reads_data()
def evaluate(
    bundle: BundleArgument,
    data: "DataRequest",
    out: OutOption,
    no_images: NoImagesOption = False,
    sweep_images: SweepImagesOption = 1_000,
    skip_unreadable: SkipUnreadableOption = False,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Measure a bundle on test images, and say whether its promises held."""
    settings = read_settings(model_store=model_store, device=device)
    found = find_bundle(bundle, settings)
    _report([found], data, out, no_images, sweep_images, skip_unreadable, settings)


@reads_data(ONE)
def compare(
    bundles: Annotated[
        list[str], Argument(metavar="BUNDLE...", help="Folders, names, or NAME@VERSION.")
    ],
    data: "DataRequest",
    out: OutOption,
    policy: Annotated[
        str | None, Option(help="The policy to compare them under. Default: each one's own.")
    ] = None,
    no_images: NoImagesOption = False,
    sweep_images: SweepImagesOption = 1_000,
    skip_unreadable: SkipUnreadableOption = False,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Put several bundles side by side on the same test images, and compare each with the first."""
    settings = read_settings(model_store=model_store, device=device)
    found = [find_bundle(name, settings) for name in bundles]
    under_policy = [replace(each, default_policy=each.policy(policy)[0]) for each in found]
    _report(under_policy, data, out, no_images, sweep_images, skip_unreadable, settings)


def _report(
    bundles: list[Bundle],
    data: "DataRequest",
    out: Path,
    no_images: bool,
    sweep_images: int,
    skip_unreadable: bool,
    settings: Settings,
) -> None:
    from demur_training.make import evaluating
    from demur_training.reports.differences import differences
    from demur_training.reports.summary import summary_lines, warning_lines
    from demur_training.tasks.reading import open_source_for

    evaluations = evaluating.evaluate(
        bundles,
        open_source_for(bundles, data),
        out,
        settings,
        sweep_images=sweep_images,
        show_images=not no_images,
        skip_unreadable=skip_unreadable,
    )
    for evaluation in evaluations:
        print(*summary_lines(evaluation.metrics), sep="\n")
    for difference in differences(evaluations):
        print(difference.describe())
    print(f"Report: {out / REPORT}")
    for evaluation in evaluations:
        for line in warning_lines(evaluation.metrics):
            print(f"{evaluation.metrics.model}: {line}")
