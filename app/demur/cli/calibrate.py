"""`demur calibrate`."""

import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from demur.bundles.bundle import Bundle
from demur.bundles.manifest import PLAIN_NAME
from demur.cli.data_options import reads_data
from demur.cli.options import (
    BundleArgument,
    DeviceOption,
    ModelStoreOption,
    SkipUnreadableOption,
    read_rate,
)
from demur.core.assessment import Guarantee, Target, TargetKind
from demur.core.costs import HIGHEST_PRICE, Prices
from demur.core.errors import DataError, OptionError
from demur.core.policy import ALL_SCORES, Budget, ScoreName
from demur.core.settings import Settings, read_settings
from demur.models.discovery import find_bundle, is_superseded, shipped_store
from demur.models.loading import open_predictor
from demur.models.versions import is_version, recalibrating
from demur.tasks.task import Task

if TYPE_CHECKING:
    from demur_training.data import DataRequest


@reads_data()
def calibrate(
    bundle: BundleArgument,
    data: "DataRequest",
    rule: Annotated[
        Literal["mean", "median", "budget", "risk", "cost"], Option(help="How to fit.")
    ],
    score: Annotated[
        str | None,
        Option(
            help=f"The score that decides: auto, or one of {', '.join(ALL_SCORES)} that the "
            "model's task has. Default: auto, or for mean and median the task's usual one."
        ),
    ] = None,
    max_error: Annotated[
        list[str] | None,
        Option(
            metavar="[CLASS=]RATE",
            help="risk, cost: the error among accepted images, or among those accepted as CLASS.",
        ),
    ] = None,
    max_missed: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=RATE", help="risk, cost: the share of CLASS accepted without that label."
        ),
    ] = None,
    min_sensitivity: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=RATE",
            help="risk, cost: the sensitivity for CLASS among accepted images.",
        ),
    ] = None,
    min_specificity: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=RATE",
            help="risk, cost: the specificity for CLASS among accepted images.",
        ),
    ] = None,
    prevalence: Annotated[
        list[str] | None,
        Option(metavar="CLASS=RATE", help="The share of CLASS where the model will be used."),
    ] = None,
    max_referred: Annotated[
        str | None, Option(metavar="RATE", help="budget: the share that may be referred.")
    ] = None,
    review_cost: Annotated[
        str | None, Option(metavar="PRICE", help="cost: the price of one look by a person.")
    ] = None,
    error_cost: Annotated[
        list[str] | None,
        Option(
            metavar="[CLASS=]PRICE",
            help="cost: the price of an accepted wrong answer whose true class is CLASS, or of "
            "any other.",
        ),
    ] = None,
    set_coverage: Annotated[
        str | None,
        Option(
            metavar="RATE",
            help="Add prediction sets that hold the true class this often, or set how "
            "often a value's interval holds the true one (default: 90%).",
        ),
    ] = None,
    set_per_class: Annotated[
        bool, Option("--set-per-class", help="Make --set-coverage hold for each true class.")
    ] = False,
    confidence: Annotated[str, Option(metavar="RATE", help="For all targets together.")] = "95%",
    always_refer: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Refer whatever is predicted as CLASS.")
    ] = None,
    unfamiliar: Annotated[
        bool | None, Option(help="Refer unfamiliar images. Default: for risk, budget and cost.")
    ] = None,
    max_unfamiliar: Annotated[
        str | None,
        Option(
            metavar="RATE",
            help="The share of ordinary images that may be referred as unfamiliar. "
            "Default: the bundle's own, usually 7%.",
        ),
    ] = None,
    fast: Annotated[bool, Option("--fast", help="Stop drawing once acceptance is clear.")] = False,
    name: Annotated[str | None, Option(help="The policy's name. Default: such as risk-2.")] = None,
    default: Annotated[bool, Option("--default", help="Make it the bundle's default.")] = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write a copy; required for a shipped bundle.")
    ] = None,
    skip_unreadable: SkipUnreadableOption = False,
    model_store: ModelStoreOption = None,
    device: DeviceOption = None,
) -> None:
    """Add a named policy to a bundle. A RATE is a share such as 0.02, or 2%."""
    from demur_training.calibration import policies
    from demur_training.calibration.evidence import outcome
    from demur_training.calibration.requests import CAUTIOUS_RULES, Request, usual_stopping
    from demur_training.tasks import TASKS
    from demur_training.tasks.reading import load_dataset_for, open_source_for
    from demur_training.writing import copy_files, staging

    targets = (
        *_targets("error", "--max-error", max_error),
        *_targets("missed", "--max-missed", max_missed),
        *_targets("false_negative", "--min-sensitivity", min_sensitivity),
        *_targets("false_positive", "--min-specificity", min_specificity),
    )
    if targets and max_referred:
        raise OptionError(
            "One policy cannot limit both the errors and the referrals. Leave out --max-referred, "
            "and --rule risk prints how many images your limits refer; or leave out the limits on "
            "error, and --rule budget prints the error to expect."
        )
    if not (rule == "cost") == bool(review_cost) == bool(error_cost):
        raise OptionError("--rule cost needs --review-cost and --error-cost, and they need it.")
    if rule != "cost" and (rule == "risk") != bool(targets):
        raise OptionError(
            "--rule risk goes with --max-error, --max-missed, --min-sensitivity or "
            "--min-specificity, and they with it or with --rule cost."
        )
    mix = dict(_class_rate("--prevalence", text) for text in prevalence or ()) or None
    if mix and rule not in CAUTIOUS_RULES:
        raise OptionError("--prevalence goes with the rules risk, budget and cost.")
    if mix and prevalence and len(mix) < len(prevalence):
        raise OptionError("--prevalence names a class twice.")
    if (rule == "budget") != bool(max_referred):
        raise OptionError("--rule budget goes with --max-referred, and that with it.")
    level = read_rate(confidence)
    if level < 0.5:
        raise OptionError(f"--confidence {confidence} is below one half; the usual is 95%.")
    settings = read_settings(model_store=model_store, device=device)
    found = find_bundle(bundle, settings)
    # A link is followed once, since it may come to point at another model meanwhile.
    opened = Bundle.open(found.folder.resolve())
    guarantee = Guarantee(confidence=level, targets=targets, prevalence=mix) if targets else None
    budget = None
    if max_referred:
        budget = Budget(max_referred=read_rate(max_referred), confidence=level, prevalence=mix)
    if not score and rule in CAUTIOUS_RULES:
        score = "auto"
    prices = None
    if review_cost and error_cost:
        prices = _prices(review_cost, error_cost, mix, opened.task, settings)
    request = Request(
        rule,
        _score(score) if score else None,
        guarantee,
        budget,
        tuple(always_refer or ()),
        unfamiliar,
        usual_stopping(opened.manifest) if fast else None,
        set_coverage=None if set_coverage is None else read_rate(set_coverage),
        set_per_class=set_per_class,
        max_unfamiliar=read_rate(max_unfamiliar) if max_unfamiliar else None,
        prices=prices,
    )
    name, is_named = name or request.usual_name, bool(name)
    if not re.fullmatch(PLAIN_NAME, name):
        raise OptionError("--name takes up to 64 ASCII letters, digits, '.', '_' and '-'.")

    if (
        name == opened.default_policy
        and opened.policy(name)[1].guarantee
        and not (targets or default)
    ):
        raise OptionError(
            f"'{name}' is the default policy, and this rule has no limit on error. Choose another "
            "--name, or add --default if you mean that."
        )
    if out is None and opened.folder.parent == shipped_store():
        raise OptionError(f"'{opened.name}' ships with Demur; calibrate a copy, with --out DIR.")
    if out is None and is_superseded(found.folder, settings):
        raise OptionError(
            f"'{found.name}' has versions, so that folder is no longer served. Give the name and "
            "--model-store to calibrate the version in service, or calibrate a copy with --out DIR."
        )
    with ExitStack() as stack:
        if out is not None:
            opened = copy_files(opened, stack.enter_context(staging(out)))
        elif is_version(found):
            note = f"Calibrated {name}."
            opened = stack.enter_context(recalibrating(found, settings, note=note))
        predictor = open_predictor(opened, settings, require_noise=False)
        task = TASKS[opened.manifest.task].calibration
        request.check(predictor, task)
        source = open_source_for([opened], data)
        policies.check_sampling(source, request)
        dataset = load_dataset_for(opened, source, skip_unreadable=skip_unreadable)
        if not is_named and bool(source.studies) != bool(opened.policy(None)[1].study):
            # It must not take the place of a policy for the other unit.
            name += "-study" if source.studies else "-image"
        calibrated, stored_as = policies.calibrate(predictor, task, dataset, name, request, default)
    policy = calibrated.policies[stored_as]
    stored = "Replaced" if stored_as in opened.policies else "Stored"
    place = f"a new version of {found.name}" if is_version(found) else found.folder
    print(f"{stored} in {out or place}; the default policy is {calibrated.default_policy}.")
    if stored_as != calibrated.default_policy and not calibrated.policy(None)[1].certified:
        print("That one refers every image; --default makes a new policy the default.")
    print(outcome(stored_as, policy))
    _print_costs(calibrated)
    if stored_as != name:
        raise DataError(f"The new policy is not certified, so the working '{name}' was kept.")
    if default and not policy.certified:
        kept = calibrated.default_policy != name
        result = "it was not made the default" if kept else "the model refers every image"
        raise DataError(f"'{name}' is not certified, so {result}.")


def _score(name: str) -> ScoreName | Literal["auto"]:
    choices: tuple[ScoreName | Literal["auto"], ...] = (*ALL_SCORES, "auto")
    for choice in choices:
        if choice == name:
            return choice
    raise OptionError(f"Unknown score '{name}'; choose from {', '.join(choices)}.")


def _class_rate(flag: str, text: str) -> tuple[str, float]:
    label, _, rate = text.rpartition("=")
    if not label.strip() and flag != "--max-error":
        raise OptionError(f"{flag} takes CLASS=RATE, not '{text}'.")
    return label.strip(), read_rate(rate)


def _targets(kind: TargetKind, flag: str, texts: list[str] | None) -> list[Target]:
    targets = []
    for text in texts or ():
        label, rate = _class_rate(flag, text)
        most = round(1 - rate, 12) if flag.startswith("--min") else rate
        targets.append(Target(kind=kind, label=label or None, max=most))
    return targets


def _price(flag: str, text: str) -> float:
    try:
        price = float(text)
    except ValueError:
        price = math.nan
    if not 0 <= price <= HIGHEST_PRICE:
        raise OptionError(
            f"{flag} takes a price such as 0.5 or 1200, with no comma or currency, not '{text}'."
        )
    return price


def _prices(
    review: str, errors: list[str], mix: dict[str, float] | None, task: Task, settings: Settings
) -> Prices:
    from demur_training.calibration.requests import CLASS_TARGET
    from demur_training.tasks import TASKS

    priceable = set(task.classes if CLASS_TARGET in TASKS[task.name].calibration.flags else ())
    look = _price("--review-cost", review)
    if look == 0:
        raise OptionError("--review-cost must be above 0.")
    pairs = (text.rpartition("=") for text in errors)
    by_class = {label.strip(): _price("--error-cost", price) for label, _, price in pairs}
    if len(by_class) < len(errors):
        raise OptionError("--error-cost prices the same errors twice.")
    other = by_class.pop("", None)
    if by_class and not priceable:
        raise OptionError(f"A {task.name} model's errors have no class; write --error-cost PRICE.")
    unknown, unpriced = by_class.keys() - priceable, priceable - by_class.keys()
    if unknown:
        raise OptionError(f"The model has no class '{min(unknown)}'; it has {task.some_classes}.")
    if other is None and (unpriced or not task.picks_one_label):
        lacking = f"a true '{min(unpriced)}'" if unpriced else "a finding that is not there"
        raise OptionError(
            f"An error about {lacking} has no price. Add --error-cost PRICE, which prices every "
            "error that no CLASS=PRICE does."
        )
    return Prices(
        review=look,
        by_class=dict(sorted(by_class.items())),
        # An image of none of the classes may turn up later.
        other=max(by_class.values()) if other is None else other,
        audit_rate=settings.audit_rate,
        readers=settings.readers,
        prevalence=mix,
    )


def _print_costs(bundle: Bundle) -> None:
    if bundle.prices:
        print(f"{bundle.prices.describe()} {bundle.prices.describe_use()}")
    for name, policy in bundle.policies.items():
        costs = bundle.costs_of(policy)
        if costs:
            mark = " (default)" if name == bundle.default_policy else ""
            print(f"  {name}{mark}: {costs.describe()}")
