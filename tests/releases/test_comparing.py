"""The comparisons catch what would break a user, and let through what would not."""

import copy
import json

import pytest

from tests.releases.comparing import differences, unexplained
from tests.releases.running import frozen_releases, read_json
from tests.releases.schemas import openapi_differences, schema_differences

GONE = object()
REPLY = {"label": "cat", "refer": False, "scores": {"entropy": 0.5}, "history": [{"revision": 1}]}


def edited(document, path, value):
    """A copy with `value` at a path such as "a.0.b", or without that place if it is GONE."""
    document = place = copy.deepcopy(document)
    *parents, last = [int(step) if len(step) == 1 else step for step in path.split(".")]
    for step in parents:
        place = place[step]
    if value is GONE:
        del place[last]
    else:
        place[last] = value(place[last]) if callable(value) else value
    return document


@pytest.mark.parametrize(
    ("path", "value", "failing"),
    [
        ("latency", 1, []),
        ("history.0.source", "api", []),
        ("scores.entropy", 0.500_009, []),
        ("scores.entropy", 0.500_02, ["r/scores/entropy"]),
        ("scores.entropy", float("nan"), ["r/scores/entropy"]),
        ("scores.entropy", None, ["r/scores/entropy"]),
        ("scores.entropy", GONE, ["r/scores/entropy"]),
        ("label", "dog", ["r/label"]),
        ("refer", 0, ["r/refer"]),
        ("history.0.revision", 2, ["r/history/0/revision"]),
        ("history", [], ["r/history"]),
        ("history", lambda entries: entries * 2, ["r/history"]),
    ],
)
def test_a_lost_or_changed_field_fails_and_a_new_one_passes(path, value, failing):
    assert [each.path for each in differences(REPLY, edited(REPLY, path, value), "r")] == failing


@pytest.mark.parametrize(
    ("path", "value", "failures"),
    [("scores.entropy", 0.9, 0), ("scores.entropy", GONE, 1), ("label", "dog", 1)],
)
def test_a_correction_excuses_only_a_new_value_at_its_path(path, value, failures):
    found = differences(REPLY, edited(REPLY, path, value), "r")
    assert len(unexplained(found, "# Why.\n\nr/*/entropy  # And here.\n")) == failures


def frozen(name):
    return read_json(frozen_releases()[-1] / "interface" / f"{name}.json")


def plus(item):
    return lambda items: [*items, item]


SCHEMAS = "components.schemas"
STATS = "paths./v1/stats.get"
FILTER = {"name": "task", "in": "query", "schema": {"type": "string"}}
NULLABLE = {"anyOf": [{"type": "boolean"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("path", "value", "breaks"),
    [
        (f"{STATS}.summary", "Other words", False),
        (f"{STATS}.parameters", plus(FILTER), False),
        (f"{STATS}.parameters.0.schema.maximum", 10_000, False),
        (f"{SCHEMAS}.Verdict.properties.source", {"type": "string"}, False),
        (f"{SCHEMAS}.Assessment.properties.latency", {"type": "number"}, False),
        (f"{SCHEMAS}.Case.properties.state.enum", plus("expired"), False),
        (f"{SCHEMAS}.Claim.properties.case.anyOf", plus({"type": "object"}), False),
        ("paths./v1/stats", GONE, True),
        (f"{STATS}.responses.200", GONE, True),
        (f"{STATS}.parameters.1", GONE, True),
        (f"{STATS}.parameters", plus(FILTER | {"required": True}), True),
        (f"{STATS}.parameters.0.schema.maximum", 365, True),
        (f"{STATS}.parameters.0.schema.default", 7, True),
        (f"{SCHEMAS}.NewClass.required", plus("cases"), True),
        (f"{SCHEMAS}.Verdict.properties.outcome.enum.0", GONE, True),
        (f"{SCHEMAS}.Referral.properties.threshold", GONE, True),
        (f"{SCHEMAS}.Referral.properties.refer", NULLABLE, True),
        (f"{SCHEMAS}.Referral.properties.reasons.items.type", "integer", True),
        (f"{SCHEMAS}.Referral.required.0", GONE, True),
    ],
)
def test_openapi_is_compared_by_what_a_caller_needs(path, value, breaks):
    document = frozen("openapi")
    assert bool(list(openapi_differences(document, edited(document, path, value)))) == breaks


def test_a_component_may_be_renamed():
    document = frozen("openapi")
    text = json.dumps(document).replace('/Referral"', '/Decision"')
    renamed = json.loads(text.replace('"Referral"', '"Decision"'))
    assert "Referral" not in renamed["components"]["schemas"]
    assert list(openapi_differences(document, renamed)) == []


TRAIN = "properties.demur train"


@pytest.mark.parametrize(
    ("path", "value", "breaks"),
    [
        (f"{TRAIN}.properties.--passes", {"type": "integer"}, False),
        (f"{TRAIN}.properties.--optimiser.enum", plus("lion"), False),
        (f"{TRAIN}.properties.argument 1", lambda one: {"anyOf": [one, {"type": "array"}]}, False),
        (f"{TRAIN}.required", [], False),
        (TRAIN, GONE, True),
        (f"{TRAIN}.required", plus("--task"), True),
        (f"{TRAIN}.properties.--epochs", GONE, True),
        (f"{TRAIN}.properties.--epochs.variable", "DEMUR_TRAIN_PASSES", True),
        (f"{TRAIN}.properties.--views.default", 2, True),
        (f"{TRAIN}.properties.--seed.default", 1, True),
        (f"{TRAIN}.properties.--optimiser.enum.0", GONE, True),
    ],
)
def test_flags_are_compared_by_what_a_script_needs(path, value, breaks):
    flags = frozen("flags")
    found = schema_differences(flags, edited(flags, path, value), "flags", is_input=True)
    assert bool(list(found)) == breaks
