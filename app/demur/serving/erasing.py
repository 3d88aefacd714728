"""Erasing from a running service: first from the tables, then from the files."""

import asyncio
from functools import partial

from demur.core.errors import NotFoundError
from demur.core.tags import read_part
from demur.models.traces import remove_traces, stop_retraining
from demur.review import erasure
from demur.review.schemas import AnswerSearch, Erasure
from demur.serving.stored_state import StoredState


async def erase_case(state: StoredState, case_id: str, by: str) -> None:
    work = partial(erasure.erase_case, outbox=state.outbox, case_id=case_id, by=by)
    await _clear_files(state, await state.write(work))
    # Cases may be deleted by the thousand, so rewriting the file is left to the background.
    await asyncio.to_thread(state.database.scrub)


async def erase(state: StoredState, wanted: AnswerSearch, by: str) -> Erasure:
    """Erase the answers with a reference, or else a whole group. It is safe to repeat."""
    await state.flush_traffic()
    answers = cases = 0
    has_stopped = False
    while True:
        work = partial(erasure.erase_some, outbox=state.outbox, wanted=wanted, by=by)
        removed = await state.write(work)
        if not removed.answers:
            break
        has_stopped |= await _clear_files(state, removed)
        answers, cases = answers + len(removed.answers), cases + len(removed.cases)
    existed, names = answers > 0, []
    if wanted.group and not wanted.reference:
        names, part = [wanted.group], read_part(wanted.tag)
        existed = await state.write(
            lambda connection: erasure.erase_group_name(
                connection, names[0], part, by, had_answers=answers > 0
            )
        )
        if part and not existed:
            names = []  # The models are every site's, and this name may be another site's.
    # Even if nothing was found, since an earlier try may have been cut short.
    await asyncio.to_thread(remove_traces, names, state.settings)
    overwritten = await asyncio.to_thread(state.database.overwrite_deleted)
    if not existed:
        kind = "reference" if wanted.reference else "group"
        raise NotFoundError(
            f"Nothing is stored with that {kind}; it may have been erased.", code=f"unknown_{kind}"
        )
    return Erasure(
        answers=answers, cases=cases, stopped_retraining=has_stopped, overwritten=overwritten
    )


async def _clear_files(state: StoredState, removed: erasure.Removed) -> bool:
    """Return whether a retraining had to be stopped."""
    state.database.holds_deleted = True
    # A retraining reads the cases that have a verdict, and those that are kept apart.
    used = {case.model for case in removed.cases if case.outcome or case.worth is None}
    has_stopped = await asyncio.to_thread(stop_retraining, used, state.settings)
    await asyncio.to_thread(remove_traces, removed.groups, state.settings)
    return has_stopped
