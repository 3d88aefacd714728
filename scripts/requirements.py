"""Usage: requirements.py [EXTRA...]. Prints the dependencies of the project in this folder."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = (project["optional-dependencies"][extra] for extra in sys.argv[1:])
print(*project["dependencies"], *(line for lines in extras for line in lines), sep="\n")
