"""How each policy and part of the traffic stands, and what a manager should do about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from demur.bundles.bundle import Bundle
from demur.core.assessment import Guard
from demur.core.policy import Policy
from demur.core.stats import Tally, judge
from demur.core.tags import describe_tags, enclosing, narrowed, part_of, tags_of
from demur.http.hold_notices import some_of
from demur.monitor.guard.guards import Guards, describe_course
from demur.monitor.ledger.counts import ALL_TRAFFIC
from demur.monitor.schemas import GuardStats, Hold, PolicyStats, Promise, Stats

# So many open audits are ordinary, even if they outnumber those that have a verdict.
MOST_CHECKS_WAITING = 20
CHECKS_TRIED = (10, 20, 50, 100, 200, 300, 500, 1_000, 2_000, 3_000, 5_000, 10_000)


@dataclass(frozen=True)
class State:
    """`{rate}` stands for the audit rate, and `{verdicts}` for the number that are needed."""

    label: str
    tone: Literal["good", "warn", "bad", "plain"]
    headline: str
    demur_does: str
    people_do: str = ""
    with_verdicts: str = ""
    without_verdicts: str = ""


TO_RESUME = "About {verdicts} more should let Demur answer alone again."
NO_PROSPECT = "Those so far show no answers to be safe. Mend the cause, or retrain."
REQUESTED = State(
    "On hold",
    "bad",
    "Carry on by hand: someone has put the model on hold",
    "It sends every image to a person, and will not resume by itself.",
    "Once the cause is mended, an admin resumes it on the Models page.",
)
HELD = State(
    "On hold",
    "bad",
    "Carry on by hand for now: too many answers were wrong",
    "It sends every image to a person, learns from their verdicts which answers are safe, and "
    "then resumes by itself.",
    "Look for what changed in the images.",
    TO_RESUME,
    NO_PROSPECT,
)
UNANSWERED = State(
    "On hold",
    "bad",
    "Carry on by hand for now: the images have changed, and nobody has checked the answers",
    "It sends every image to a person, and resumes by itself once the checks have verdicts.",
    with_verdicts=TO_RESUME,
)
BROKEN = State(
    "Promise broken",
    "bad",
    "Do not rely on it: a promise is broken",
    "It still answers alone. Only a broken limit on error puts a model on hold.",
    "Calibrate again on a random sample of recent images, or retrain.",
)
UNPROVEN = State(
    "On hold, new",
    "warn",
    "Carry on, with some images by hand: their tags are new to the model",
    "It sends those images to a person, and starts to answer them when the verdicts allow.",
    with_verdicts="About {verdicts} more should let Demur answer them alone.",
    without_verdicts=NO_PROSPECT,
)
TIGHTENED = State(
    "Tightened",
    "warn",
    "Carry on, with more work for people than usual",
    "It answers only the images that verdicts have shown to be safe, and has {rate} of those "
    "checked. It takes on more as the verdicts allow.",
    with_verdicts="About {verdicts} more should let Demur take on more.",
    without_verdicts="Those so far allow no more than this. To win back the rest, retrain.",
)
UNAUDITED = State(
    "Unchecked",
    "warn",
    "Nobody can tell: no answer is being checked",
    "It answers alone, and would not notice errors.",
    "Set DEMUR_AUDIT_RATE above 0.",
)
SUSPECTED = State(
    "Checking errors",
    "warn",
    "Carry on: Demur is looking into some wrong answers",
    "It has {rate} of its answers checked, and holds the model if errors keep coming.",
    with_verdicts="About {verdicts} more with no error would end the extra checks.",
)
CHANGED = State(
    "Images changed",
    "warn",
    "Carry on, but the images have changed since calibration",
    "It has {rate} of its answers checked, to learn whether the change does harm.",
    "Look for what changed. If it is there to stay, calibrate again.",
    "About {verdicts} more should tell.",
)
NEGLECTED = State(
    "Checks waiting",
    "warn",
    "Carry on, but catch up: most checks have no verdict",
    "It has {rate} of its answers checked, and cannot notice errors until people answer those.",
)
UNCERTIFIED = State(
    "Not certified",
    "warn",
    "Carry on by hand: the model has no certified policy",
    "It sends every image to a person.",
    "Calibrate it, or retrain it on the verdicts.",
)
UNPROMISED = State(
    "No limit on error",
    "plain",
    "Carry on at your own risk: no limit on error was promised",
    "It has {rate} of its answers checked, but no number of errors would put it on hold.",
    "Watch the error below.",
)
NEW = State(
    "New",
    "good",
    "Carry on: Demur is checking a fresh start",
    "It has {rate} of its answers checked at first, and fewer if all is well.",
    with_verdicts="About {verdicts} more end the extra checks.",
)
NORMAL = State(
    "Normal",
    "good",
    "Carry on: the checks show nothing wrong",
    "It has {rate} of its answers checked, and would check more at the first sign of trouble.",
    with_verdicts="None is urgent. About {verdicts} more would confirm the promise.",
)
CONFIRMED = State(
    "Confirmed", "good", "Carry on: the checks confirm every promise", NORMAL.demur_does
)
MOST_URGENT_FIRST = (
    *(REQUESTED, HELD, UNANSWERED, BROKEN, UNPROVEN, TIGHTENED, SUSPECTED, CHANGED),
    *(UNAUDITED, NEGLECTED, UNCERTIFIED, UNPROMISED, NEW, NORMAL, CONFIRMED),
)
BY_CAUSE = {"request": REQUESTED, "errors": HELD, "unanswered": UNANSWERED, "new_tag": UNPROVEN}


@dataclass(frozen=True)
class Standing:
    """One policy in service, for one part of the traffic."""

    model: str
    policy_name: str
    policy: Policy
    is_default: bool
    part: str
    guard: Guard
    hold: Hold | None
    # None until its first image, also after a resumption.
    figures: PolicyStats | None

    @property
    def name(self) -> str:
        tags = describe_tags(tags_of(self.part))
        return f"{self.model} under {self.policy_name}" + (f" ({tags})" if tags else "")

    @property
    def steering(self) -> GuardStats | None:
        """What the guard makes of its checks, once it has had an image."""
        return self.guard if isinstance(self.guard, GuardStats) else None

    @property
    def recent_images(self) -> int:
        return self.figures.recent_images if self.figures else 0

    @property
    def max_error(self) -> float | None:
        targets = self.policy.guarantee.targets if self.policy.guarantee else ()
        return next((target.max for target in targets if target.label is None), None)

    @property
    def state(self) -> State:
        if self.guard.state == "held":
            if self.hold:
                return BY_CAUSE[self.hold.cause]
            return HELD if self.policy.covers(self.part) else UNPROVEN
        figures, steering = self.figures, self.steering
        promises = [*figures.promises, figures.coverage] if figures else []
        statuses = {promise.status for promise in promises if promise}
        if "broken" in statuses:
            return BROKEN
        if steering and steering.threshold is not None:
            return TIGHTENED
        if steering and steering.concern == "errors":
            return SUSPECTED
        if figures and figures.drift and figures.drift.alarm:
            return CHANGED
        if not self.policy.certified:
            return UNCERTIFIED
        if self.guard.audit_rate == 0:
            return UNAUDITED
        if figures and figures.audits.open > max(MOST_CHECKS_WAITING, figures.audits.error.of):
            return NEGLECTED
        if self.policy.guarantee is None:
            return UNPROMISED
        if self.guard.state == "checking":
            return NEW
        return CONFIRMED if statuses == {"kept"} else NORMAL

    @property
    def verdicts_needed(self) -> int | None:
        if self.state is NORMAL and self.figures:
            return _checks_to_confirm(self.figures.promises)
        is_waiting = bool(self.state.with_verdicts)
        return self.steering.verdicts_needed if self.steering and is_waiting else None


@dataclass(frozen=True)
class Advice:
    state: State
    about: str
    demur_does: str
    people_do: str
    verdicts: str
    # The policy and part whose bound on wrong answers is printed.
    bounded: Standing | None


def find_standings(
    stats: Stats, served: Mapping[str, Bundle], guards: Guards, limit: str = ""
) -> list[Standing]:
    """The most urgent first. A default policy is listed even before its first image."""
    found = [
        standing
        for bundle in served.values()
        for standing in _standings_of(bundle, stats, guards)
        if limit in enclosing(standing.part)
    ]
    return sorted(found, key=lambda each: (MOST_URGENT_FIRST.index(each.state), each.name))


def _standings_of(bundle: Bundle, stats: Stats, guards: Guards) -> Iterator[Standing]:
    holds = {part_of(hold.tags): hold for hold in stats.holds if hold.model == bundle.name}
    whole = holds.get(ALL_TRAFFIC)
    # Right after a resumption, the figures that have the guard are no longer served.
    latest = {
        (each.policy, part_of(each.tags)): each
        for each in sorted(stats.policies, key=lambda each: each.served)
        if each.model.name == bundle.name and each.calibrated and (each.served or each.guard)
    }
    for name, part in {*latest, *_expected(bundle, set(latest), holds)}:
        figures = latest.get((name, part))
        course = guards.course(bundle, name, part)
        yield Standing(
            model=bundle.name,
            policy_name=name,
            policy=bundle.policies[name],
            is_default=name == bundle.default_policy,
            part=part,
            guard=(figures and figures.guard) or describe_course(course, stats.audit_rate),
            hold=whole if whole and not whole.ends_by_itself else holds.get(part),
            figures=figures if figures and figures.served else None,
        )


def _expected(
    bundle: Bundle, seen: set[tuple[str, str]], holds: Mapping[str, Hold]
) -> list[tuple[str, str]]:
    """The default policy's parts that need a row although they may have had no image."""
    name, policy = bundle.policy(None)
    covered = {narrowed(part, policy.tags) for each, part in seen if each == name}
    calibrated = set(policy.parts) if policy.tags else {ALL_TRAFFIC}
    held = {part for part, hold in holds.items() if part or hold.ends_by_itself}
    return [(name, part) for part in (calibrated - covered) | held]


def having_a_say(standings: list[Standing]) -> list[Standing]:
    """Those with recent images, and the defaults. Nothing could clear an alarm of the others."""
    busy = {each.model for each in standings if each.is_default and each.recent_images}
    return [
        each
        for each in standings
        if each.recent_images
        or (each.is_default and each.model not in busy)
        or (each.hold and each.state in (REQUESTED, HELD, UNANSWERED))
    ]


def advise(standings: list[Standing], waiting: int) -> Advice | None:
    """About the most urgent state among those that have a say. `waiting` counts the cases."""
    heard = having_a_say(standings)
    if not heard:
        return None
    state = heard[0].state
    alike = [each for each in heard if each.state is state]
    rates = sorted({each.guard.audit_rate for each in alike})
    rate = f"{'up to ' if len(rates) > 1 else ''}{100 * rates[-1]:g}%"
    bounded = [each for each in heard if each.steering and each.steering.bound.answers]
    return Advice(
        state,
        about=some_of([each.name for each in alike]),
        demur_does=state.demur_does.format(rate=rate),
        people_do=f"{_about_the_queue(waiting)} {state.people_do}".strip(),
        verdicts=describe_verdicts(alike),
        bounded=bounded[0] if bounded else None,
    )


def describe_verdicts(alike: list[Standing]) -> str:
    """How many more these need together, which are all in one state. Empty if that is unknown."""
    state, needed = alike[0].state, [each.verdicts_needed for each in alike]
    total = sum(filter(None, needed))
    if total:
        return state.with_verdicts.format(verdicts=f"{total:,}")
    return state.without_verdicts if any(each.steering for each in alike) else ""


def _about_the_queue(waiting: int) -> str:
    if waiting == 0:
        return "No case is waiting. Answer new ones as they come."
    if waiting == 1:
        return "Answer the case that is waiting."
    return f"Answer the {waiting:,} cases that are waiting, oldest first."


def _checks_to_confirm(promises: list[Promise]) -> int | None:
    """About how many more would confirm them all, if they were like those so far."""
    unsettled = [each for each in promises if each.status == "undecided"]
    if not unsettled or any(each.unit == "group" for each in unsettled):
        return None

    def would_confirm(promise: Promise, more: int) -> bool:
        basis = promise.basis
        trials = basis.of + more
        failures = round(trials * basis.count / max(basis.of, 1))
        lost = max(0, basis.unknown - promise.open)
        tally = Tally(failures, trials, lost, lost)
        return judge(tally, promise.target.max, len(promises)).status == "kept"

    for more in CHECKS_TRIED:
        if all(would_confirm(promise, more) for promise in unsettled):
            return more
    return None
