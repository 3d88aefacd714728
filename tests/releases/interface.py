"""The public interface, in the form in which its snapshot is kept."""

import inspect
import json
from typing import get_type_hints

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, TypeAdapter
from typer.main import get_command

import demur
import demur_training
from demur.cluster import application
from tests.releases import running
from tests.releases.carrying_on import send_new_requests
from tests.releases.private import Settings, command_line
from tests.releases.schemas import inlined

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def snapshot(installation):
    running.load_database(installation.release, installation.database)
    with installation.serving() as service:
        # Some metrics appear only after an image.
        send_new_requests(installation, service)
        exposition = service.call("root", "GET", "/metrics").text
        openapi = service.get("/openapi.json")
    return {
        "openapi": openapi,
        "metrics": metrics(exposition),
        "flags": commands(),
        "settings": settings(),
        "python": python_names(demur.load(installation.facts["default_model"])),
    }


def commands():
    """One JSON schema, with a property for each command, and in that for each flag and argument."""
    return {"properties": dict(_described(get_command(command_line), ["demur"]))}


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


def python_names(model):
    """One JSON schema, with a property for each public name, and in that for each of its parts."""
    public = {f"demur.{name}": getattr(demur, name) for name in demur.__all__}
    public |= {
        "demur.cluster.application": application,
        "demur_training.export": demur_training.export,
        "demur_training.add_dropout": demur_training.add_dropout,
    }
    for client in (demur.Client, demur.AsyncClient):
        for name, method in inspect.getmembers(client, inspect.isfunction):
            if not name.startswith("_") or name in ("__enter__", "__aenter__"):
                public[f"demur.{client.__name__}.{name}"] = method
    for name in ("predict", "name", "classes"):
        public[f"model.{name}"] = getattr(model, name)
    return {"properties": {name: _parts(value) for name, value in public.items()}}


def _parts(value):
    """The classes that catch an error, the fields of a result, or the parameters of a call."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return {"properties": {f"is a {base.__name__}": {} for base in value.__mro__}}
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return {"properties": {name: {} for name in value.model_fields}}
    return _parameters(value) if callable(value) else {}


def _parameters(function):
    properties, required = {}, []
    for place, parameter in enumerate(inspect.signature(function).parameters.values(), start=1):
        has_default = parameter.default is not parameter.empty
        properties[parameter.name] = {"default": repr(parameter.default)} if has_default else {}
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            properties[f"{parameter.name} as argument {place}"] = {}
        if not has_default and parameter.kind not in VARIADIC:
            required.append(parameter.name)
    return {"properties": properties, "required": required}
