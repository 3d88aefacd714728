"""The private names that start Demur in this process, which is seconds quicker than a new one.

Freezing runs an earlier release's code, so the places that a name has had stay listed.
"""

from pathlib import Path
from pkgutil import resolve_name

import demur


def find(name, *modules):
    """From the first of the modules that the imported Demur has."""
    package = Path(demur.__file__).parent
    for module in modules:
        path = package.joinpath(*module.split("."))
        if path.with_suffix(".py").exists() or (path / "__init__.py").exists():
            return resolve_name(f"demur.{module}:{name}")
    raise ImportError(f"{name} has moved. Add its module to {__file__}.")


create_app = find("create_app", "http.app", "api.app")
Settings = find("Settings", "core.settings", "settings")
main = find("main", "cli")
command_line = find("app", "cli")
