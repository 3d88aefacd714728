"""Today's commands, settings and metrics, in the form in which they are frozen."""

import json
from typing import get_type_hints

from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter
from typer.main import get_command

from demur.cli import app
from demur.core.settings import Settings
from tests.releases.schemas import inlined


def commands():
    """One JSON schema, with a property for each command, and in that for each flag and argument."""
    return {"properties": dict(_described(get_command(app), ["demur"]))}


def _described(command, words):
    properties, required = {}, []
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        schema = _values(parameter, get_type_hints(command.callback)[parameter.name])
        if parameter in arguments:
            names = [f"argument {arguments.index(parameter) + 1}"]
        else:
            names = parameter.opts + parameter.secondary_opts
            automatic = "_".join([*words, parameter.name]).upper().replace("-", "_")
            # `demur --version` has no variable.
            schema["variable"] = parameter.envvar or (automatic if words[1:] else None)
        properties |= dict.fromkeys(names, schema)
        if parameter.required:
            required.append(names[0])
    yield " ".join(words), {"properties": properties, "required": required}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _described(subcommand, [*words, name])


def _values(parameter, annotation):
    """What the parameter takes. One that may be repeated also takes a single value."""
    (whole,) = _given_forms(inlined(TypeAdapter(annotation).json_schema()))
    many = parameter.multiple or parameter.nargs == -1
    one = {
        key: value for key, value in (whole["items"] if many else whole).items() if key != "format"
    }
    for keyword, attribute in (("minimum", "min"), ("maximum", "max")):
        if getattr(parameter, attribute, None) is not None:
            one[keyword] = getattr(parameter, attribute)
    schema = {"anyOf": [one, {"type": "array", "items": one}]} if many else one
    return schema | {"default": json.loads(json.dumps(parameter.default, default=str))}


def _given_forms(schema):
    """Null stands for a value that was left out, which is not something that a user types."""
    return [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]


def settings():
    """One JSON schema, with a property for each variable of the service."""
    prefix = Settings.model_config["env_prefix"]
    schema = inlined(Settings.model_json_schema())
    properties = {
        (prefix + name).upper(): {"anyOf": _given_forms(field), "default": field.get("default")}
        for name, field in schema["properties"].items()
    }
    required = [(prefix + name).upper() for name in schema.get("required", [])]
    return {"properties": properties, "required": required}


def metrics(exposition):
    """The type and the labels of each series in a reply from /metrics."""
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    }
