"""What the stored bundles and the shipped models answer, under each of their policies."""

import functools

import demur

from .steady import FRESH, steady

# Further than this from a threshold or a tie, no processor's rounding changes an answer.
CLEAR_OF_THRESHOLD = 1e-3
CLEAR_OF_TIE = 3e-5


def run(release, policies):
    """`policies` lists the policies of each model, under "stored" and under "shipped"."""
    images, photographs = (sorted((release / name).iterdir()) for name in ("images", "photographs"))
    return {
        "stored": {
            name: ask(demur.load(release / "models" / name, device="cpu"), names, images)
            for name, names in policies["stored"].items()
        },
        "shipped": {
            name: ask(demur.load(name, device="cpu"), names, photographs)
            for name, names in policies["shipped"].items()
        },
    }


def ask(model, policies, files):
    predict = functools.cache(lambda policy, file: model.predict(file, policy=policy))

    def decision(policy, file):
        result = predict(policy, file)
        referral = result.referral
        if referral.threshold is not None:
            assert abs(referral.value - referral.threshold) > CLEAR_OF_THRESHOLD, (policy, file)
        return {
            "samples": result.samples,
            "label": result.prediction.label,
            "value": referral.value,
            "refer": referral.refer,
            "reasons": " ".join(referral.reasons),
        }

    def rule(policy):
        referral = predict(policy, files[0]).referral.model_dump(mode="json")
        names = ("policy_version", "score", "threshold", "thresholds", "calibrated", "guarantee")
        return {name: referral[name] for name in names}

    def whole_reply(file):
        reply = model.predict(file, include_draws=True).model_dump(mode="json")
        draws = reply.pop("draws")["values"]
        for *_, second, first in map(sorted, draws):
            assert first - second > CLEAR_OF_TIE, (model.name, file)
        return steady(reply, FRESH) | {"first and last draw": [draws[0], draws[-1]]}

    return {
        "classes": list(model.classes),
        "replies": {file.name: whole_reply(file) for file in files},
        "policies": {
            policy: rule(policy) | {file.name: decision(policy, file) for file in files}
            for policy in policies
        },
    }
