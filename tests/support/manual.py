"""Reading the examples out of the manual, and following them as a reader would."""

import itertools
import json
import os
import re
import shlex
import subprocess
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.data import demur
from tests.support.server import serving_forked

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Where the examples expect a service. Each is replaced by the address of the test's own.
SERVICE_ADDRESS = re.compile(r"http://127\.0\.0\.1:8000|https://demur\.lab\.example")


@cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_in(page, language):
    return [each.content for each in tokens_of(page) if each.info == language]


def spans_in(page):
    """The code that stands in its sentences and tables."""
    parts = (part for block in tokens_of(page) for part in block.children or ())
    return [part.content for part in parts if part.type == "code_inline"]


def example(page, containing, language="sh"):
    found = [block for block in blocks_in(ROOT / page, language) if containing in block]
    assert len(found) == 1, f"{page} has {len(found)} examples with {containing!r}."
    return found[0]


def commands_in(script):
    """The words of each line, without its comment and the variables that it starts with."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        words = list(itertools.dropwhile(lambda word: re.match(r"\w+=", word), words))
        if words:
            yield words


class Reader:
    """Follows examples in the current folder. A server that one starts ends with `stack`."""

    def __init__(self, stack):
        self.stack = stack
        self.url = None

    def run(self, script):
        """What each command printed; for curl, the reply's JSON. Installing is left out."""
        return [self._run_command(words) for words in commands_in(script) if words[0] != "pip"]

    def run_python(self, source, **names):
        with redirect_stdout(StringIO()) as printed:
            exec(self._addressed(source), names)
        return printed.getvalue()

    def _addressed(self, text):
        return SERVICE_ADDRESS.sub(lambda _: self.url, text)

    def _run_command(self, words):
        program, *arguments = map(self._addressed, words)
        if program == "curl":
            return self._curl(arguments)
        assert program == "demur", f"The tests cannot run {program}."
        if arguments[0] == "serve":
            server = serving_forked(*arguments[1:], DEMUR_DATA_DIR=os.environ["DEMUR_DATA_DIR"])
            self.url = self.stack.enter_context(server).url
            return self.url
        return self._demur(arguments)

    def _curl(self, arguments):
        addresses = [word for word in arguments if "://" in word]
        assert [address.startswith(f"{self.url}/") for address in addresses] == [True]
        command = ["curl", "--silent", "--fail-with-body", "--noproxy", "*", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        return json.loads(done.stdout or "null")

    def _demur(self, arguments):
        redirected = arguments[-2:-1] == [">"]
        with redirect_stdout(StringIO()) as printed:
            error = demur(*(arguments[:-2] if redirected else arguments))
        assert error is None, error
        if redirected:
            Path(arguments[-1]).write_text(printed.getvalue())
        return printed.getvalue()
