"""Many images and verdicts in few transactions, through the service's own counting code."""

import asyncio
import random
import uuid

from demur.monitor.ledger.entries import LedgerEntry
from demur.review import verdicts
from demur.review.intake import Submission
from demur.review.schemas import Verdict
from tests.support.review import review_of
from tests.support.toy import WEIGHTS, picture, toy_bundle, toy_policy


def arrive(client, images, model=None):
    """Serve (image, group) pairs, each distinct image predicted once. Returns their cases' ids."""
    service, writer = client.app.state.service, review_of(client).writer
    predictor = service.models.predictors[model or review_of(client).settings.default_model]
    replies = {image: predictor.predict(image) for image in {image for image, _ in images}}
    arrivals = [
        writer.prepare(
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


def guarded_replies(client, images, part="", store=True):
    """The default model's replies as its guard lets them out. Each image is predicted once."""
    review = review_of(client)
    predictor = client.app.state.service.models.get(None)
    predicted = {
        image: next(predictor.assess_with_pauses([predictor.read(image)], None, None, (), part))
        for image in set(images)
    }
    replies = [predicted[image].model_copy(update={"id": uuid.uuid4().hex}) for image in images]
    replies = review.guards.apply(predictor.bundle, replies, review.settings.audit_rate, part)
    if not store:
        return replies
    arrivals = [
        review.writer.prepare(predictor.bundle, reply, lambda: b"x", None, None, None, part=part)
        for reply in replies
    ]
    return asyncio.run(review.writer.submit(Submission(arrivals)))


def settle(client, labels):
    """Give each case of {id: label} that verdict, and a second opinion if it needs one."""
    review = review_of(client)
    with review.database.writing() as connection:
        for case, label in labels.items():
            verdict = Verdict(outcome="label", label=label)
            if verdicts.give(connection, review.outbox, case, verdict, "a").state == "disputed":
                verdicts.give(connection, review.outbox, case, verdict, "b")


def review_two_classes(store, make_client, images, **policy):
    """Serve and review pictures between red and green. Returns the client, and {case: truth}."""
    two_class_bundle(store / "two", **policy)
    client, chance = make_client(default_model="two", audit_rate=0.8), random.Random(0)
    review_of(client).writer.lottery.seed(1)
    greens = [chance.uniform(-1, 1) for _ in range(images)]
    pictures = [
        picture((128 - round(100 * green), 128 + round(100 * green), 0)) for green in greens
    ]
    cases = arrive(client, [(image, None) for image in pictures])
    truths = {
        case: "green" if chance.gauss(green, 0.35) > 0 else "red"
        for case, green in zip(cases, greens, strict=True)
        if case
    }
    settle(client, truths)
    return client, truths


def two_class_bundle(folder, **policy):
    policies = {"p": toy_policy(**{"threshold": 0.3} | policy)}
    return toy_bundle(folder, ("red", "green"), weights=WEIGHTS[:, :2].copy(), policies=policies)


def entry(lottery=1.0, sample_rate=0.0, **fields):
    """A ledger entry of an accepted image that nobody has seen, unless `fields` say otherwise."""
    usual = {
        "id": uuid.uuid4().hex,
        "stream_id": "",
        "model": "m",
        "at": 0.0,
        "referred": False,
        "held": False,
        "audit_rate": sample_rate,
        "kept_apart": lottery < sample_rate,
        "score": None,
        "probability": None,
        "predicted": "red",
    }
    return LedgerEntry(lottery=lottery, sample_rate=sample_rate, **usual | fields)
