"""What a model answers on CIFAR-10's test images. It is slow and never varies, so it is kept."""

import numpy as np

import demur
from benchmarks.speed.places import STORE, TEST_IMAGES, WORK


def answers(name, count, policy=None):
    """For the first images: the class, whether it is right and referred, and the draws made."""
    model = demur.load(STORE / name, device="cpu")
    policy_version = model.bundle.policy_versions[policy or model.bundle.default_policy]
    kept = WORK / f"answers-{name}-{policy_version}-{count}.npz"
    if not kept.exists():
        with np.load(TEST_IMAGES) as test:
            images, labels = test["images"][:count], test["labels"][:count]
        replies = []
        for some in np.array_split(images, -(-count // 64)):
            replies += model.assess(np.array([model.read(image) for image in some]), policy)
        predicted = np.array([model.classes.index(reply.prediction.label) for reply in replies])
        np.savez(
            kept,
            predicted=predicted,
            right=predicted == labels,
            referred=[reply.referral.refer for reply in replies],
            samples=[reply.samples for reply in replies],
        )
    return np.load(kept)
