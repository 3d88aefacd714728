"""The steps that every bundle ends with: draws, checks, policies and report.

The step before them, the network, is each command's own. A step takes a bundle in its staging
folder and writes there, so each can be called alone.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from demur.bundles import FAMILIARITY, READING, Bundle
from demur.core.files import write_atomically
from demur.core.policy import Policy
from demur.core.settings import Settings
from demur.models.loading import open_predictor
from demur.models.predictor import Predictor
from demur_training.calibration import good_parts
from demur_training.calibration.costs import costs_to_store
from demur_training.calibration.evidence import outcome
from demur_training.calibration.policies import fit_policies
from demur_training.calibration.promises import withdraw_broken
from demur_training.calibration.requests import Succession, inherited_requests, usual_requests
from demur_training.calibration.storing import store_usual_policies
from demur_training.calibration.studies import for_another_unit, in_units
from demur_training.calibration.unfamiliar import add_examples, add_familiarity
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.dealing import SplitData
from demur_training.data.history import History
from demur_training.data.request import Remembered
from demur_training.make.int8 import to_int8
from demur_training.make.views import KINDS, choose_views, with_views
from demur_training.options import FinishOptions
from demur_training.progress import say
from demur_training.reports.files import write_report
from demur_training.reports.metrics import Evaluation, Metrics
from demur_training.tasks import TASKS
from demur_training.writing import add_policies


def finish(
    bundle: Bundle,
    data: SplitData,
    history: History,
    options: FinishOptions,
    settings: Settings,
    *,
    augmentations: Collection[str] = KINDS,
    check_rows: Rows | None = None,
) -> Metrics:
    """Run every step, and return the figures of the test images, or else of those that certify.

    `history` is what the network has seen before; the bundle records that and `data`.
    """
    history.adding_splits(data.dataset, data.splits).write(bundle.folder)
    if data.dataset.source.reading != Remembered():
        write_atomically(bundle.folder / READING, data.dataset.source.reading.model_dump_json())
    bundle = add_draws(bundle, data, options, settings, augmentations)
    bundle = TASKS[bundle.manifest.task].fit_settings(bundle, data, settings)
    bundle = add_checks(bundle, data, options, settings, check_rows)
    predictor = certify(bundle, data, settings, options.succeeds)

    store = partial(_store, bundle, options.succeeds)
    rows = data.rows(Split.TEST if data.sizes[Split.TEST] else Split.CALIBRATION)
    evaluation = put_to_the_test(predictor, data.dataset, rows, options, store)
    tested = evaluation.bundle
    costs = costs_to_store(tested, tested.prices, tested.policies.values(), evaluation.seen)
    if costs:
        add_policies(tested, Bundle.open(tested.folder).policies, costs=costs)
    if settings.write_reports:
        write_report([evaluation], bundle.folder)
    return evaluation.metrics


def add_draws(
    bundle: Bundle,
    data: SplitData,
    options: FinishOptions,
    settings: Settings,
    augmentations: Collection[str] = KINDS,
) -> Bundle:
    """The bundle with the int8 trunk and the views that were asked for.

    `augmentations` are those of the network's training, where they are known.
    """
    dataset, validation = data.dataset, data.rows(Split.VALIDATION)
    if options.int8:
        bundle = to_int8(bundle, bundle.folder, dataset, validation, settings)
    if options.views > 1:
        views = choose_views(bundle, dataset, validation, options.views, settings, augmentations)
        bundle = with_views(bundle, views, bundle.folder)
    return bundle


def add_checks(
    bundle: Bundle,
    data: SplitData,
    options: FinishOptions,
    settings: Settings,
    rows: Rows | None = None,
) -> Bundle:
    """The bundle with its check for unfamiliar images, and any images to compare with.

    The check is fitted to `rows`. Without them, one that the bundle has is kept if it still holds,
    and else it is fitted to the training images.
    """
    manifest, training = bundle.manifest, data.rows(Split.TRAINING)
    if not manifest.feature_groups or len(training) == 0:
        return bundle
    if manifest.cascade and FAMILIARITY not in manifest.files:
        return bundle  # One of its models cannot have a check.
    if rows is None and (options.int8 or FAMILIARITY not in manifest.files):
        rows = training
    if rows is not None:
        task, validation = TASKS[manifest.task].calibration, data.rows(Split.VALIDATION)
        bundle = add_familiarity(
            bundle, task, data.dataset, rows, validation, settings, options.max_unfamiliar
        )
    if options.keep_examples:
        bundle = add_examples(bundle, data.dataset, training, settings)
    return bundle


def certify(
    bundle: Bundle, data: SplitData, settings: Settings, succeeds: Succession | None = None
) -> Predictor:
    """Fit and store the usual policies, and those of the version that the bundle `succeeds`."""
    opened = open_predictor(bundle, settings, require_noise=False)
    predictor, dataset, study = in_units(opened, data.dataset)
    task = TASKS[bundle.manifest.task].calibration
    requests = usual_requests(predictor, task, may_promise=not dataset.source.biased)
    if bundle.manifest.normal and not dataset.source.biased:
        requests |= good_parts.usual_policies(bundle.manifest)
    if study:
        requests = {
            name: replace(request, study=study)
            for name, request in requests.items()
            if not request.stopping
        }
    if succeeds:
        requests |= inherited_requests(succeeds.bundle, predictor, task)
    for_other_units = [name for name, request in requests.items() if request.study != study]
    requests = {name: requests[name] for name in requests if name not in for_other_units}
    tags = dataset.source.tag_names
    # A policy that is inherited keeps its own tags, or its lack of them, unless others are asked.
    inherited = succeeds.bundle.policies if succeeds and succeeds.bundle.tag_names == tags else {}
    for name in requests.keys() - inherited.keys():
        requests[name] = replace(requests[name], tags=tags)
    guide, rows = (
        dataset.leaders(data.rows(each)) for each in (Split.VALIDATION, Split.CALIBRATION)
    )
    if bundle.manifest.normal:
        requests = good_parts.naming_the_mix(requests, dataset, rows)
    policies, _ = fit_policies(predictor, task, dataset, guide, rows, requests, succeeds)
    if succeeds:
        policies |= {
            name: for_another_unit(succeeds.bundle.policies[name]) for name in for_other_units
        }
    for name, policy in policies.items():
        say(outcome(name, policy))
    return Predictor(_store(bundle, succeeds, policies), predictor.settings, predictor.source)


def measure(
    predictor: Predictor, dataset: Dataset, rows: Rows, sweep_images: int, show_images: bool
) -> Evaluation:
    """By study, if the data has studies. No image is then changed or shown."""
    predictor, dataset, study = in_units(predictor, dataset)
    if study:
        sweep_images, show_images = 0, False
    task = TASKS[predictor.task.name]
    return task.measure(predictor, dataset, dataset.leaders(rows), sweep_images, show_images)


def put_to_the_test(
    predictor: Predictor,
    dataset: Dataset,
    rows: Rows,
    options: FinishOptions,
    store: Callable[[Mapping[str, Policy]], Bundle],
) -> Evaluation:
    """Measure a bundle for its own report. If that breaks a promise, `store` what is left.

    Bundles are passed on and outlive their cases, so this names no file and shows no case.
    """
    unnamed = replace(dataset, source=dataset.source.without_names())
    show_images = options.show_images and not dataset.cases[rows].any()
    evaluation = measure(predictor, unnamed, rows, options.sweep_images, show_images)
    policies = evaluation.bundle.policies
    standing = withdraw_broken(policies, evaluation.seen.take(evaluation.independent))
    if standing == policies or dataset.reviewed[rows].all():
        return evaluation

    before = evaluation.metrics.policies
    predictor = Predictor(
        store(predictor.bundle.policies | standing), predictor.settings, predictor.source
    )
    evaluation = measure(predictor, unnamed, rows, options.sweep_images, show_images)
    # A withdrawn promise stays in the report, with the figures that broke it.
    outcomes = {
        name: replace(found, promises=before[name].promises)
        for name, found in evaluation.metrics.policies.items()
    }
    return replace(evaluation, metrics=replace(evaluation.metrics, policies=outcomes))


def _store(bundle: Bundle, succeeds: Succession | None, policies: Mapping[str, Policy]) -> Bundle:
    task = TASKS[bundle.manifest.task].calibration
    if bundle.manifest.normal:
        task = replace(task, defaults=good_parts.DEFAULTS)
    return store_usual_policies(bundle, policies, task, succeeds.bundle if succeeds else None)
