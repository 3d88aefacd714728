"""Many images and verdicts in few transactions, through the service's own counting code."""

import asyncio
import uuid

from demur.review import verdicts
from demur.review.arrivals import Submission
from demur.schemas.cases import Verdict
from tests.support.review import review_of


def arrive(client, images, model=None):
    """Serve (image, group) pairs, each distinct image predicted once. Returns their cases' ids."""
    service, writer = client.app.state.service, review_of(client).writer
    predictor = service.models.predictors[model or review_of(client).settings.default_model]
    replies = {image: predictor.predict(image) for image in {image for image, _ in images}}
    arrivals = [
        writer.arrive(
            predictor.bundle,
            replies[image].model_copy(update={"id": uuid.uuid4().hex}),
            lambda image=image: image,
            None,
            None,
            group,
        )
        for image, group in images
    ]
    return [reply.referral.case for reply in asyncio.run(writer.submit(Submission(arrivals)))]


def settle(client, labels):
    """Give each case of {id: label} that verdict, and a second opinion if it needs one."""
    review = review_of(client)
    with review.database.writing() as connection:
        for case, label in labels.items():
            verdict = Verdict(outcome="label", label=label)
            if verdicts.give(connection, review.outbox, case, verdict, "a").state == "disputed":
                verdicts.give(connection, review.outbox, case, verdict, "b")
