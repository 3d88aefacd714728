"""Making a plan: choosing the network, size, length and augmentation that options leave open.

Each candidate gets the largest size at which half of its usual epochs fit. If not even two epochs
do, or the network is frozen, it learns from fewer images. The lowest risk on 250 validation
images wins the trial, and with fewer than 50 there are no trials. A frozen network gains less
after its trial, so its risk must be a tenth lower. A mirror or turn is used if the trial keeps
enough of its lead over guessing on images so changed.

The frozen network becomes the second model of a cascade if the two trials together have a risk
a fifth below either's, and if that leaves the first at least half of its training.
"""

import time
from dataclasses import dataclass, replace

import numpy as np
import torch

from demur.core.errors import DemurError, OptionError
from demur.images import Preprocessing
from demur_training.data import Split
from demur_training.make.training.budget import Costs, Measure, fit_into, measure_costs
from demur_training.make.training.checkpoints import CHECKPOINT, EarlierRun, read_checkpoint
from demur_training.make.training.epochs import (
    draw_logits,
    on_features,
    start_training,
    train_epoch,
)
from demur_training.make.training.images import TrainingImages, with_side
from demur_training.make.training.plan import USUAL_NET, Plan, recipe_with
from demur_training.networks.batches import Batches, Change
from demur_training.networks.devices import choose_device
from demur_training.networks.pretrained import own_preprocessing
from demur_training.networks.recipes import BACKBONE_PREFIXES
from demur_training.options import TrainOptions
from demur_training.progress import say, warn
from demur_training.tasks import TASKS
from demur_training.tasks.fitting import Validation, joined
from demur_training.tasks.reading import open_source
from demur_training.tasks.task import OfflineTask

JUDGED_IMAGES = 250
FEWEST_TRIAL_IMAGES = 100
MOST_TRIAL_IMAGES = 5_000
# A trial has at most this share of the run's own epochs.
EPOCH_SHARE = 0.25
# Each takes images of shape (N, H, W, C) the way that the augmentation of its name does.
SYMMETRIES: dict[str, Change] = {
    "flip": lambda pixels: pixels[:, :, ::-1],
    "upend": lambda pixels: pixels[:, ::-1],
    "turn": lambda pixels: np.rot90(pixels, axes=(1, 2)),
}
USUAL_MINUTES = 15
# The rest is room for a wrong estimate.
PLANNED_SHARE = 0.92
TRIAL_SHARE = 0.04
FEWEST_JUDGED = 50
FROZEN_BACKBONE = "hf:facebook/dinov2-small"
# ImageNet's features have nothing to offer smaller images.
SMALLEST_PRETRAINED = 32
LARGEST_SMALL = 64
# Between two trials: of solar cells, where the frozen network led by 1.2 and ended better, and of
# blood cells, where it had 0.9 and ended worse.
FROZEN_HANDICAP = 1.1
CASCADE_LOSS, TRAINING_KEPT = 0.8, 0.5
CHOICES = ("net", "freeze", "then", "resize", "size", "epochs", "training_images", "augment")


@dataclass(frozen=True)
class TrialResult:
    """What a short training showed on validation images."""

    validation: Validation
    # The changes that leave the labels true. None if the trial cannot tell.
    symmetries: tuple[str, ...] | None
    # The (draws, images, classes) logits and the labels, for a task that can have a cascade.
    draws: tuple[torch.Tensor, torch.Tensor] | None = None


def make_plan(options: TrainOptions) -> Plan:
    """Read the data, and settle everything that decides the run."""
    started = time.monotonic()
    earlier = EarlierRun.open(options.earlier_run) if options.earlier_run else None
    source = open_source(options.data)
    task = TASKS[source.task]
    _refuse_other_tasks_options(options, task)
    options = replace(options, task=task.name)
    if earlier:
        options = earlier.complete(options)
    if options.net or options.freeze:
        recipe_with(options)  # Refuse what does not go together before the images are read.

    if options.then:
        recipe_with(TrainOptions(options.data, options.out, net=options.then, task=task.name))

    images = TrainingImages.read(source, options, earlier)
    images.describe()
    before = options.succeeds or earlier
    error_limit = (
        task.given_limit(options)
        or (before.bundle.manifest.error_limit if before else None)
        or images.fitting.usual_limit(images.dataset, images.rows(Split.TRAINING))
    )
    plan = _choose(Plan(options, images, earlier, error_limit), started)
    return plan if earlier else replace(plan, images=images.prepared_by(_preprocessing(plan)))


def plan_second(first: Plan) -> Plan:
    """The settled plan of the second model, if `first` is that of a cascade."""
    plan = _upright_if_needed(first.of_second())
    plain = first.images.preprocessing.model_copy(update={"scaling": None})
    return replace(plan, images=first.images.prepared_by(with_side(plain, plan.side)))


def _refuse_other_tasks_options(options: TrainOptions, task: OfflineTask) -> None:
    others = [each for each in TASKS.values() if each is not task]
    refused = [each.limit_option for each in others if each.given_limit(options) is not None]
    given = vars(options) | {"views": options.views > 1}
    refused += [name for name in task.refused_options if given.get(name)]
    if refused:
        flag = str(refused[0]).replace("_", "-")
        raise OptionError(f"This data is read for {task.name}, which takes no --{flag}.")


def _preprocessing(plan: Plan) -> Preprocessing:
    chosen = with_side(plan.images.preprocessing, plan.side)
    if plan.options.resize or not plan.net.startswith(BACKBONE_PREFIXES):
        return chosen
    own = own_preprocessing(plan.net, plan.options.size)
    of_the_data = {"colour": chosen.colour, "intensity_range": chosen.intensity_range}
    return own.model_copy(update=of_the_data) if own else chosen


def _choose(asked: Plan, started: float) -> Plan:
    """The plan with nothing left open. The command `started` then, by `time.monotonic`."""
    options, images = asked.options, asked.images
    device = choose_device(options.device)
    measure = _measuring(device)
    if options.net and not options.minutes:
        plan = _upright_if_needed(asked)
        if not options.epochs:
            _say_time(measure(plan, plan.side).of_run(plan) + _second_seconds(plan, measure))
        return plan
    if (options.out / CHECKPOINT).exists():
        return _as_before(asked)

    allowed = 60 * (options.minutes or USUAL_MINUTES)

    def fitted(plan: Plan) -> tuple[Plan, Costs]:
        spent = time.monotonic() - started + _second_seconds(plan, measure)
        return fit_into(PLANNED_SHARE * allowed - spent, plan, measure)

    def leaves_time(cascade: Plan) -> bool:
        (plan, costs), (alone, _) = fitted(cascade), fitted(cascade.having(then=None))
        work, usual = (each.epochs * each.sizes[Split.TRAINING] for each in (plan, alone))
        seconds = costs.of_run(plan) + _second_seconds(plan, measure)
        return seconds <= allowed - (time.monotonic() - started) and work >= TRAINING_KEPT * usual

    candidates, reason = _candidates(asked, measure)
    fits = [(candidate, *fitted(candidate)) for candidate in candidates]
    in_time = [(each, plan, costs) for each, plan, costs in fits if costs.of_run(plan) <= allowed]
    fits = in_time or fits[:1]
    chosen = fits[0][0]
    may_augment = not (options.augment or options.freeze) and images.side >= SMALLEST_PRETRAINED
    may_augment &= images.dataset.source.can_flip
    if images.sizes[Split.VALIDATION] >= FEWEST_JUDGED and (len(fits) > 1 or may_augment):
        seconds = TRIAL_SHARE * allowed
        trials = [(each, run_trial(plan, costs, seconds, device)) for each, plan, costs in fits]
        chosen, result = min(trials, key=lambda trial: _handicapped_loss(*trial))
        if len(trials) > 1:
            reason = "its trial promised the most"
        pair = _paying_pair(trials)
        if pair and leaves_time(pair[0]):
            chosen, result = pair
            reason = f"its trial did best with a frozen {FROZEN_BACKBONE} for the hard images"
        if result.symmetries is not None and may_augment:
            chosen = _with_symmetries(chosen, result.symmetries)
            survived = ", ".join(result.symmetries) or "none"
            say(f"Changes that the trial's answers survived: {survived}.")

    plan, costs = fitted(_upright_if_needed(chosen))
    say(f"Chose {plan.label}, at {plan.side} pixels, since {reason}.")
    seconds = costs.of_run(plan) + _second_seconds(plan, measure)
    _say_time(seconds)
    if seconds > allowed:
        warn("Nothing fits into the time allowed, so this is the shortest run that makes sense.")
    return plan


def _second_seconds(plan: Plan, measure: Measure) -> float:
    """What a cascade adds to a run, at the most."""
    if not plan.options.then:
        return 0
    second = plan.of_second()
    return measure(second, second.side).of_run(second)


def _paying_pair(trials: list[tuple[Plan, TrialResult]]) -> tuple[Plan, TrialResult] | None:
    """The best trial that is not frozen, as a cascade, if the frozen one mends its errors."""
    ranked = sorted(trials, key=lambda trial: trial[1].validation.loss)
    frozen = next((result for plan, result in ranked if plan.options.freeze), None)
    plan, own = next((trial for trial in ranked if not trial[0].options.freeze), ranked[0])
    if frozen is None or frozen.draws is None or own.draws is None:
        return None
    # The mean of two models' logits is the normalised geometric mean of their probabilities.
    logits, labels = (own.draws[0] + frozen.draws[0]) / 2, own.draws[1]
    together = plan.images.fitting.validate([(logits, labels)])
    say(f"Both trials together: validation {together.words}.")
    if together.loss >= CASCADE_LOSS * ranked[0][1].validation.loss:
        return None
    return plan.having(then=FROZEN_BACKBONE), own


def _handicapped_loss(plan: Plan, result: TrialResult) -> float:
    return result.validation.loss * (FROZEN_HANDICAP if plan.options.freeze else 1)


def _candidates(asked: Plan, measure: Measure) -> tuple[list[Plan], str]:
    """The networks that suit the data and options, the likeliest first, and why that one."""
    options = asked.options
    if options.net:
        return [asked], "--net names it"
    side = options.size or asked.images.side
    scratch = asked.having(net=USUAL_NET)
    if side < SMALLEST_PRETRAINED:
        return [scratch], "the images are too small for a pretrained network"
    nets = asked.images.fitting.nets_for_large_images if side > LARGEST_SMALL else ("resnet",)
    tuned = [asked.having(net=net) for net in nets]
    # The backbone's own processor would cut off the edges, where the very defect may lie.
    whole = asked.images.preprocessing.resize
    frozen = asked.having(net=FROZEN_BACKBONE, freeze=True, resize=whole)
    plans = []
    for plan in tuned if options.size or options.then else [*tuned, frozen]:
        try:
            recipe_with(plan.options)
        except OptionError:
            continue  # It does not go with a flag that was given.
        try:
            measure(plan, plan.side)
        except DemurError as error:
            warn(f"Doing without {plan.net}. {error}")
            break
        plans.append(plan)
    if not plans:
        return [scratch], "no pretrained network can be used"
    if side <= LARGEST_SMALL and options.noise_from is None:
        plans.append(scratch)
    return plans, "a pretrained network suits images of this size"


def _measuring(device: torch.device) -> Measure:
    """`measure_costs`, which times each network only once at each size."""
    known: dict[tuple[str, int], Costs] = {}

    def measure(plan: Plan, side: int) -> Costs:
        if (plan.label, side) not in known:
            known[plan.label, side] = measure_costs(plan, side, device)
        return known[plan.label, side]

    return measure


def run_trial(plan: Plan, costs: Costs, seconds: float, device: torch.device) -> TrialResult:
    """Train for about that long, without mirrors or turns, and see which of those do no harm."""
    images, side, frozen = plan.images, plan.side, plan.options.freeze
    validation = images.sample(Split.VALIDATION, JUDGED_IMAGES, side)
    judging = len(validation.rows) * (costs.caching or (1 + len(SYMMETRIES)) * costs.validating)
    passes = int((seconds - judging) / (costs.caching or costs.training))
    count = min(max(passes, FEWEST_TRIAL_IMAGES), MOST_TRIAL_IMAGES)
    training = images.sample(Split.TRAINING, count, side)
    network = plan.build(training)
    if frozen:
        plan = plan.having(training_images=len(training.rows))
        network, training, validation = on_features(
            network, training, validation, device, images.cache
        )
    else:
        plan = plan.having(training_images=None)
        epochs = max(1, min(passes // len(training.rows), int(EPOCH_SHARE * plan.epochs)))
        plan = _with_symmetries(plan, ()).having(epochs=epochs)
    optimisation = start_training(network, training, plan, device)
    for epoch in range(plan.epochs):
        train_epoch(network, training, plan, optimisation, epoch, device)

    def judge(batches: Batches) -> Validation:
        found = draw_logits(network, batches, plan.batch_size, device)
        return images.fitting.validate(found, plan.error_limit)

    draws = None
    if "then" not in plan.task.refused_options:
        draws = joined(draw_logits(network, validation, plan.batch_size, device))
    judged = images.fitting.validate([draws]) if draws else judge(validation)
    guessing = images.fitting.guessing(validation)
    say(f"Trial of {plan.label}, at {side} pixels: validation {judged.words}.")
    # A network that has learnt little loses little, whatever is done to its images.
    if frozen or not judged.error < 0.9 * guessing:
        return TrialResult(judged, None, draws)
    worst = guessing - images.fitting.skill_kept * (guessing - judged.error)
    errors = {name: judge(validation.changed(change)).error for name, change in SYMMETRIES.items()}
    return TrialResult(judged, tuple(name for name in errors if errors[name] <= worst), draws)


def _with_symmetries(plan: Plan, symmetries: tuple[str, ...]) -> Plan:
    others = [name for name in plan.augmentations if name not in SYMMETRIES]
    return plan.having(augment=",".join([*others, *symmetries]) or "none")


def _upright_if_needed(plan: Plan) -> Plan:
    if plan.options.augment or plan.images.dataset.source.can_flip:
        return plan
    return _with_symmetries(plan, ())


def _as_before(asked: Plan) -> Plan:
    """The plan of the run that was interrupted.

    Timings differ from run to run, so a resumed run takes its choices from the checkpoint.
    """
    before = read_checkpoint(asked.options.out / CHECKPOINT)["run"]
    if asked.options.net not in (None, before["net"]):
        return asked  # Resuming will name the difference.
    say("Keeping the choices of the run that was interrupted.")
    chosen = {}
    for name in CHOICES:
        value = before.get(name.replace("_", "-"))
        if value and not getattr(asked.options, name):
            chosen[name] = value
    return asked.having(**chosen)


def _say_time(seconds: float) -> None:
    minutes = round(seconds / 60)
    say(f"Expected time: {f'about {minutes} minutes' if minutes > 1 else 'a minute or so'}.")
