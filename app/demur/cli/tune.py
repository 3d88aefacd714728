"""`demur tune`."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from demur.bundles.bundle import Bundle
from demur.bundles.passes import MOST_VIEWS
from demur.cli.data_options import reads_data
from demur.cli.finishing import print_result
from demur.cli.options import (
    BundleArgument,
    DeviceOption,
    Int8Option,
    MaxUnfamiliarOption,
    ModelStoreOption,
    NoImagesOption,
    SkipUnreadableOption,
    SweepImagesOption,
    read_rate,
)
from demur.core.errors import OptionError
from demur.core.policy import ScoreName
from demur.core.settings import read_settings
from demur.models.discovery import find_bundle

if TYPE_CHECKING:
    from demur_training.data import DataRequest
    from demur_training.make.tuning import Outcome
    from demur_training.reports.metrics import Metrics


@reads_data()
def tune(
    bundle: BundleArgument,
    data: "DataRequest",
    score: Annotated[ScoreName, Option(help="The score that will decide.")] = "predictive_entropy",
    validation_images: Annotated[
        int, Option(min=1, help="The most images to try the settings on.")
    ] = 2_500,
    views: Annotated[
        int | None,
        Option(min=1, max=MOST_VIEWS, help="Try this many views, in place of rates and T."),
    ] = None,
    max_unfamiliar: MaxUnfamiliarOption = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write a copy that follows the advice, or the other flags."),
    ] = None,
    skip_unreadable: SkipUnreadableOption = False,
    int8: Int8Option = False,
    no_images: NoImagesOption = False,
    sweep_images: SweepImagesOption = 1_000,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Try noise rates and numbers of draws (T), or views, on validation images; or make int8."""
    from demur_training.data import Split, load_dataset
    from demur_training.data.dealing import choose_validation_rows
    from demur_training.data.history import History
    from demur_training.make import tuning
    from demur_training.make.int8 import to_int8
    from demur_training.make.retraining.origin import remember_copy
    from demur_training.make.views import with_views
    from demur_training.options import FinishOptions
    from demur_training.tasks import TASKS
    from demur_training.tasks.reading import open_source
    from demur_training.writing import refuse_to_overwrite

    share = read_rate(max_unfamiliar) if max_unfamiliar else None
    if share and not ((views or int8) and out):
        raise OptionError("--max-unfamiliar is for the policies that --views and --out fit.")
    if int8 and (views or not out):
        raise OptionError("--int8 writes a copy to --out. Give it views in a run of their own.")
    if out:
        refuse_to_overwrite(out)
    settings = read_settings(model_store=model_store, device=device)
    opened = find_bundle(bundle, settings)
    if opened.manifest.normal:
        raise OptionError(f"'{opened.name}' knows only good parts, and has nothing to tune.")
    if opened.manifest.cascade:
        raise OptionError(
            f"'{opened.name}' is a cascade, whose gate fits its models as they are. Tune either "
            "of those, and join them again with `demur import --then`."
        )
    if not (int8 or TASKS[opened.manifest.task].can_be_tuned):
        raise OptionError(
            f"'{opened.name}' is for {opened.manifest.task}, so only --int8 can tune it."
        )
    preprocessing = opened.manifest.preprocessing
    source = open_source(data, opened).with_classes(opened.manifest.classes)
    dataset = load_dataset(source, preprocessing, skip_unreadable=skip_unreadable)
    history = History.of(opened)
    rows = choose_validation_rows(dataset, history, validation_images)
    used = history.adding(Split.VALIDATION, dataset, rows)
    heading, metrics = f"On {len(rows):,} images, by {score}. A lower AURC is better.", None

    def write_copy(change: Callable[[Path], Bundle], *flags: str) -> "Metrics | None":
        assert out is not None
        flags += ("--max-unfamiliar", str(share)) if share else ()
        command = ["demur", "tune", opened.name, *data.arguments, *flags, "--out", out.name]
        options = FinishOptions(
            max_unfamiliar=share, sweep_images=sweep_images, show_images=not no_images
        )
        return tuning.write_changed(
            opened, change, dataset, used, out, options, settings, shlex.join(command)
        )

    if int8 and out:
        metrics = write_copy(lambda to: to_int8(opened, to, dataset, rows, settings), "--int8")
        remember_copy(opened, out, int8=True)
    elif views:
        chosen, by_views = tuning.try_views(opened, dataset, rows, views, score, settings)
        print(heading)
        _print_outcomes("views", by_views)
        if out:
            metrics = write_copy(partial(with_views, opened, chosen), "--views", str(views))
            remember_copy(opened, out, views=views)
    else:
        advice = tuning.advise(opened, dataset, rows, score, settings)
        print(heading)
        _print_outcomes("rate", advice.by_rate)
        _print_outcomes("T", advice.by_samples)
        rate = "keep the rate" if advice.rate is None else f"use the rate {advice.rate}"
        print(f"\nAdvice: {rate}, with T = {advice.samples}.")
        if out:
            tuning.write_tuned(opened, advice, used, out)
    if out:
        print()
        print_result(out, metrics, can_be_served=False)


def _print_outcomes(title: str, outcomes: Mapping[Any, "Outcome"]) -> None:
    print(f"\n{title:>8}  accuracy    AURC  its change (95% interval)")
    for level, outcome in outcomes.items():
        low, high = outcome.change.low, outcome.change.high
        change = "" if low is None or high is None else f"{low:+.4f} to {high:+.4f}"
        shown = "as it is" if level is None else level
        print(f"{shown:>8}  {outcome.accuracy:8.2%}  {outcome.aurc:.4f}  {change}")
