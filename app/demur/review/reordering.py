"""Letting a newly trained version say which of the waiting cases would teach it most."""

from contextlib import suppress

from sqlalchemy import select, update

from demur.core.errors import DemurError
from demur.models.predictor import Predictor
from demur.review.tables import PENDING, TEACHES, cases, originals
from demur.storage.database import Database

CASES_AT_ONCE = 64


def reorder(database: Database, model: str, predictor: Predictor) -> int:
    """Return how many cases it judged. Those that are kept apart keep their random order."""
    with database.reading() as connection:
        waiting = select(cases.c.id).where(PENDING, TEACHES, cases.c.model == model)
        ids = connection.scalars(waiting.order_by(cases.c.id)).all()
    judged, step = 0, predictor.input.batch_size(CASES_AT_ONCE)
    for start in range(0, len(ids), step):
        pixels = {}
        for case in ids[start : start + step]:
            with database.reading() as connection:
                image = connection.scalar(select(originals.c.image).filter_by(case_id=case))
            # A case may have no image, or may have been deleted meanwhile.
            with suppress(DemurError):
                pixels[case] = predictor.read(image or b"")
        assessments = predictor.assess(list(pixels.values()))
        with database.writing() as connection:
            for case, assessment in zip(pixels, assessments, strict=True):
                this = update(cases).where(cases.c.id == case)
                connection.execute(this.values(worth=predictor.task.worth(assessment)))
        judged += len(pixels)
    return judged
