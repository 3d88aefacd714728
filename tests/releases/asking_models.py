"""What every version of a model answers, under each of its policies."""

import shutil
from functools import partial

import demur
from tests.releases.reading import FRESH, PROSE, pixels_digest, steady
from tests.releases.running import environment

# Further than this from a threshold or a tie, no processor's rounding changes an answer.
CLEAR = 3e-5
OF_THE_RULE = ("policy_version", "score", "threshold", "thresholds", "guarantee", "screening")


def ask_stored_models(installation):
    answers = {}
    with installation.serving() as service:
        for name, policies in installation.facts["policies"]["stored"].items():
            files = installation.facts["samples"][name.partition("@")[0]]
            if files[0].endswith(".json"):
                predict = partial(assess, service, name)
            else:
                predict = partial(predict_with, demur.load(name))
            answers[name] = ask(predict, policies, [installation.release / each for each in files])
    return answers


def ask_shipped_models(installation, shipped_store):
    """Asks the shipped models as the release had them, with any replaced files put back."""
    store = shutil.copytree(shipped_store, installation.scratch / "shipped")
    if (replaced := installation.release / "replaced").exists():
        shutil.copytree(replaced, store, dirs_exist_ok=True)
    answers = {}
    with environment(DEMUR_MODEL_STORE=store):
        for name, policies in installation.facts["policies"]["shipped"].items():
            files = [installation.release / each for each in installation.facts["samples"][name]]
            answers[name] = ask(partial(predict_with, demur.load(name)), policies, files)
    return answers


def assess(service, name, file, policy):
    query = {"model": name, "queue": False} | ({"policy": policy} if policy else {})
    return service.predict(file, query)


def predict_with(model, file, policy):
    """The default policy's reply has the draws or the mask."""
    reply = model.predict(file, policy=policy).model_dump(mode="json")
    if policy is None and "probabilities" in reply:
        draws = model.predict(file, include_draws=True).draws.values
        for *_, second, first in map(sorted, draws):
            assert first == second or first - second > CLEAR, f"{file.name} is too near a tie."
        reply["first and last draw"] = [list(draws[0]), list(draws[-1])]
    if policy is None and "areas" in reply:
        reply["mask"] = pixels_digest(model.predict(file, include=["mask"]).mask)
    return reply


def ask(predict, policies, files):
    answers = {"replies": {file.name: predict(file, None) for file in files}, "policies": {}}
    for policy in policies:
        replies = {file.name: predict(file, policy) for file in files}
        rule = picked(replies[files[0].name]["referral"], *OF_THE_RULE)
        decisions = {name: decision(reply) for name, reply in replies.items()}
        answers["policies"][policy] = rule | decisions
    return steady(answers, PROSE | FRESH)


def decision(reply):
    referral = reply["referral"]
    for measure in filter(None, (referral, reply.get("novelty"))):
        if None not in (measure["value"], measure["threshold"]):
            assert abs(measure["value"] - measure["threshold"]) > CLEAR, f"Too near: {measure}"
    answer = picked(reply, "samples", "prediction", "prediction_set", "novelty")
    return answer | picked(referral, "value", "refer", "reasons")


def picked(fields, *names):
    return {name: fields[name] for name in names if name in fields}
