"""Storing policies in a bundle, which may be in use, or calibrated by others too."""

import html
import re
from collections.abc import Mapping
from pathlib import Path

from demur.bundles import MODEL_CARD, REPORT, Bundle
from demur.core.costs import Costs
from demur.core.files import locked, write_atomically
from demur.core.policy import UNCALIBRATED_NAME, Policy, uncalibrated
from demur_training.calibration.requests import TaskCalibration
from demur_training.data import Dataset, Split
from demur_training.data.dataset import Rows
from demur_training.data.history import History
from demur_training.writing import add_policies, reopen

LOCK = ".calibrate.lock"
UNCERTIFIED = "-uncertified"
LONGEST_NAME = 64

NOTICE_START, NOTICE_END = "<!-- calibrated since -->", "<!-- end of calibrated since -->"
NOTICE = (
    "The model was calibrated after this was written, so anything below about its policies may be "
    "out of date; demur evaluate measures them. They are now:"
)


def store_usual_policies(
    bundle: Bundle,
    policies: Mapping[str, Policy],
    calibration: TaskCalibration,
    earlier: Bundle | None,
) -> Bundle:
    """Store the fitted policies. Unless its owner asked otherwise, the default limits the error.

    The default of an `earlier` version stays even if it must refer every image, since callers rely
    on its promise.
    """
    kept = policies.get(earlier.default_policy) if earlier else None
    # A usual default without a limit only stood in until one with a limit could be certified.
    stood_in = earlier is not None and earlier.default_policy in calibration.defaults
    if earlier and kept and (kept.guarantee or (earlier.default_was_asked_for and not stood_in)):
        return add_policies(bundle, policies, earlier.default_policy)
    usual = [name for name in calibration.defaults if name in policies]
    if not usual:
        return add_policies(bundle, {**policies, **referring_all(bundle)}, UNCALIBRATED_NAME)
    certified = [name for name in usual if policies[name].certified]
    with_parts = [name for name in certified if policies[name].parts]
    default = (with_parts or certified or usual)[0]
    return add_policies(bundle, policies, default)


def referring_all(bundle: Bundle) -> dict[str, Policy]:
    """The default of a bundle whose policies have no limit on error."""
    reason = (
        "No policy limits its error. Add one with `demur calibrate --rule risk`, or make another "
        "the default with --default."
    )
    return {UNCALIBRATED_NAME: uncalibrated(bundle.task.usual_score, reason)}


def store_policy(
    fitted_on: Bundle,
    name: str,
    policy: Policy,
    make_default: bool,
    dataset: Dataset,
    used: Rows,
    costs: Mapping[str, Costs] | None = None,
) -> tuple[Bundle, str]:
    """Store a policy and the images it used. Return the bundle, and the name that the policy got.

    A policy that refers everything takes neither the name nor the default from one that works.
    A bundle's first policy with a limit on error becomes its default.
    """
    with locked(fitted_on.folder / LOCK):
        bundle = reopen(fitted_on)
        working = {each for each, stored in bundle.policies.items() if stored.certified}
        if not policy.certified:
            make_default &= bundle.default_policy not in working
            if name in working:
                name = name[: LONGEST_NAME - len(UNCERTIFIED)] + UNCERTIFIED
        History.of(bundle).adding(Split.CALIBRATION, dataset, used).write(bundle.folder)
        added, default = {name: policy}, name if make_default else None
        if bundle.policy(None)[1].rule == "none" and not make_default:
            if not policy.guarantee:
                added = referring_all(bundle) | added
            default = next(iter(added))
        bundle = add_policies(bundle, added, default, costs)
        mark_out_of_date(bundle)
    return bundle, name


def replace_policies(bundle: Bundle, policies: Mapping[str, Policy]) -> Bundle:
    """Put these in place of the bundle's own, but for any that were calibrated meanwhile."""
    with locked(bundle.folder / LOCK):
        current = reopen(bundle).policies
        unchanged = (name for name in policies if current.get(name) == bundle.policies[name])
        changed = add_policies(bundle, current | {name: policies[name] for name in unchanged})
        mark_out_of_date(changed, report=False)
    return changed


def mark_out_of_date(bundle: Bundle, *, report: bool = True) -> None:
    """Head the report and the model card with a notice, and the policies as they are now."""
    lines = [
        html.escape(
            f"{name}{' (default)' if name == bundle.default_policy else ''}: {policy.describe()}",
            quote=False,
        )
        for name, policy in bundle.policies.items()
    ]
    # Markdown shows a block of HTML as it is, so one notice serves both files.
    items = "".join(f"<li>{' '.join(line.split())}</li>\n" for line in lines)
    notice = f"<div class='callout'>\n<p><strong>{NOTICE}</strong></p>\n<ul>\n{items}</ul>\n</div>"
    if report:
        _insert_notice(bundle.folder / REPORT, notice, after="<main[^>]*>")
    _insert_notice(bundle.folder / MODEL_CARD, notice, after=r"\A# .*")


def _insert_notice(path: Path, notice: str, after: str) -> None:
    """Put the notice after the first match of a pattern, in place of any earlier one."""
    if not path.is_file():
        return
    # As bytes, since the user may have saved the file in any encoding.
    content = re.sub(f"(?s)\n\n{NOTICE_START}.*?{NOTICE_END}\n".encode(), b"", path.read_bytes())
    title = re.search(after.encode(), content)
    place = title.end() if title else 0
    block = f"\n\n{NOTICE_START}\n{notice}\n{NOTICE_END}\n".encode()
    write_atomically(path, content[:place] + block + content[place:])
