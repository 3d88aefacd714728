"""Comparing JSON schemas and OpenAPI documents by what they mean to a caller.

An input must take all that it took, with the same defaults, and require nothing new. A reply must
keep its fields and their types. Wording, and the names of components and operations, are ignored.
"""

import math

from tests.releases.comparing import Difference, changed, lost

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def openapi_differences(frozen, today):
    frozen, today = inlined(frozen), inlined(today)
    for route, operations in frozen["paths"].items():
        for method, old in operations.items():
            path = f"openapi/{method.upper()} {route}"
            if new := today["paths"].get(route, {}).get(method):
                yield from _operation(old, new, path)
            else:
                yield lost(path)


def inlined(document):
    """The document with each `$ref` replaced by what it points to. Recursion is cut short."""

    def resolve(node, above):
        if isinstance(node, list):
            return [resolve(item, above) for item in node]
        if not isinstance(node, dict):
            return node
        rest = {key: resolve(value, above) for key, value in node.items() if key != "$ref"}
        reference = node.get("$ref")
        if reference is None or reference in above:
            return rest
        target = document
        for step in reference.split("/")[1:]:
            target = target[step]
        return resolve(target, {*above, reference}) | rest

    return resolve(document, set())


def _operation(old, new, path):
    yield from schema_differences(_parameters(old), _parameters(new), path, is_input=True)
    old_body, new_body = old.get("requestBody", {}), new.get("requestBody", {})
    if new_body.get("required") and not old_body.get("required"):
        yield Difference(f"{path}/body", "is now required")
    yield from _content(old_body, new_body, f"{path}/body", is_input=True)
    for status, reply in old["responses"].items():
        if status in new["responses"]:
            yield from _content(reply, new["responses"][status], f"{path}/{status}", is_input=False)
        else:
            yield lost(f"{path}/{status}")


def _parameters(operation):
    """An operation's parameters, as the schema of one object."""
    named = {f"{each['in']} {each['name']}": each for each in operation.get("parameters", [])}
    return {
        "properties": {name: each["schema"] for name, each in named.items()},
        "required": [name for name, each in named.items() if each.get("required")],
    }


def _content(old, new, path, *, is_input):
    for media_type, content in old.get("content", {}).items():
        place = f"{path}/{media_type}"
        if media_type in new.get("content", {}):
            schemas = content.get("schema", {}), new["content"][media_type].get("schema", {})
            yield from schema_differences(*schemas, place, is_input=is_input)
        else:
            yield lost(place)


def schema_differences(old, new, path, *, is_input):
    """Yield what would break a caller of `old`. Both schemas are free of `$ref`."""
    # `variable` is the environment variable of a command's option.
    for keyword in ("default", "variable") if is_input else ():
        if old.get(keyword) is not None and old[keyword] != new.get(keyword):
            yield changed(f"{path}/{keyword}", old[keyword], new.get(keyword))
    old_forms, new_forms = _forms(old), _forms(new)
    old_types = {form.get("type") for form in old_forms}
    if not is_input and None not in old_types:
        for kind in {form.get("type") for form in new_forms} - old_types:
            yield Difference(path, f"can now be {kind or 'anything'}")
    for form in old_forms:
        kind = form.get("type")
        fitting = {kind}
        if is_input:
            fitting |= {None, "number"} if kind == "integer" else {None}
        attempts = [
            list(_form_differences(form, other, path, is_input))
            for other in new_forms
            if other.get("type") in fitting
        ]
        if attempts:
            yield from min(attempts, key=len)
        elif is_input or kind != "null":
            yield Difference(path, f"can no longer be {kind or 'anything'}")


def _forms(schema):
    """The alternatives of a union; any other schema is its own only alternative."""
    if union := schema.get("anyOf") or schema.get("oneOf"):
        shared = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
        return [form for member in union for form in _forms(shared | member)]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": kind} for kind in schema["type"]]
    return [schema]


def _choices(form):
    return [form["const"]] if "const" in form else form.get("enum")


def _form_differences(old, new, path, is_input):
    old_choices, new_choices = _choices(old), _choices(new)
    if old_choices and new_choices and any(each not in new_choices for each in old_choices):
        yield changed(path, old_choices, new_choices)
    old_required, new_required = set(old.get("required", [])), set(new.get("required", []))
    new_fields = new.get("properties", {})
    if is_input:
        yield from _new_restrictions(old, new, path)
        for name in sorted(new_required - old_required):
            yield Difference(f"{path}/{name}", "is now required")
    else:
        if old.get("format") not in (None, new.get("format")):
            yield changed(f"{path}/format", old["format"], new.get("format"))
        for name in sorted((old_required - new_required) & new_fields.keys()):
            yield Difference(f"{path}/{name}", "may now be left out")

    for name, field in old.get("properties", {}).items():
        if name in new_fields:
            yield from schema_differences(
                field, new_fields[name], f"{path}/{name}", is_input=is_input
            )
        else:
            yield lost(f"{path}/{name}")
    for keyword in ("items", "additionalProperties"):
        if isinstance(old.get(keyword), dict):
            inner = new[keyword] if isinstance(new.get(keyword), dict) else {}
            yield from schema_differences(old[keyword], inner, f"{path}/each", is_input=is_input)
    for index, pair in enumerate(
        zip(old.get("prefixItems", []), new.get("prefixItems", []), strict=False)
    ):
        yield from schema_differences(*pair, f"{path}/{index}", is_input=is_input)


def _new_restrictions(old, new, path):
    if _choices(new) and not _choices(old):
        yield Difference(path, f"now takes only {_choices(new)}")
    if new.get("additionalProperties") is False and old.get("additionalProperties") is not False:
        yield Difference(path, "now refuses unknown fields")
    tighter = [key for key in LOWER_BOUNDS if new.get(key, -math.inf) > old.get(key, -math.inf)]
    tighter += [key for key in UPPER_BOUNDS if new.get(key, math.inf) < old.get(key, math.inf)]
    tighter += [key for key in ("pattern", "format") if new.get(key) not in (None, old.get(key))]
    for key in tighter:
        yield changed(f"{path}/{key}", old.get(key), new[key])
