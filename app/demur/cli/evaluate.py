"""`demur evaluate` and `demur compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from demur.bundles.discovery import find_bundle
from demur.bundles.manifest import REPORT
from demur.cli.options import (
    BundleArgument,
    DataArgument,
    DeviceOption,
    ModelStoreOption,
    NoImagesOption,
    SkipUnreadableOption,
    SweepImagesOption,
)
from demur.settings import read_settings

OutOption = Annotated[
    Path, Option(metavar="DIR", help="For report.html, metrics.json and predictions.csv.")
]


def evaluate(
    bundle: BundleArgument,
    data: DataArgument,
    out: OutOption,
    no_images: NoImagesOption = False,
    sweep_images: SweepImagesOption = 1_000,
    skip_unreadable: SkipUnreadableOption = False,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Measure a bundle on test images, and say whether its promises held."""
    compare([bundle], data, out, no_images, sweep_images, skip_unreadable, model_store, device)


def compare(
    bundles: Annotated[list[str], Argument(metavar="BUNDLE...", help="Folders, or names.")],
    data: DataArgument,
    out: OutOption,
    no_images: NoImagesOption = False,
    sweep_images: SweepImagesOption = 1_000,
    skip_unreadable: SkipUnreadableOption = False,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Put several bundles side by side in one report, on the same test images."""
    from demur_training.datasets import open_source
    from demur_training.evaluation import run
    from demur_training.evaluation.summary import summary_lines

    settings = read_settings(model_store=model_store, device=device)
    evaluations = run.evaluate(
        [find_bundle(name, settings) for name in bundles],
        open_source(data),
        out,
        settings,
        sweep_images=sweep_images,
        show_images=not no_images,
        skip_unreadable=skip_unreadable,
    )
    for evaluation in evaluations:
        print(*summary_lines(evaluation.metrics), sep="\n")
    print(f"Report: {out / REPORT}")
