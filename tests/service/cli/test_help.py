"""`--help` shows the few flags that most people need first."""

import re

import pytest

from demur.cli import main


@pytest.mark.parametrize(
    ("command", "first", "heading", "later"),
    [
        ("serve", ["--model-store", "--port"], "Deployment", "--workers"),
        ("predict", ["--model", "--policy", "--format", "--out"], "Assessing elsewhere", "--url"),
    ],
)
def test_the_usual_flags_come_first(capsys, command, first, heading, later):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    sections = dict(each.partition(":\n")[::2] for each in capsys.readouterr().out.split("\n\n"))
    assert re.findall(r"^  (--[a-z-]+)", sections["Options"], re.MULTILINE) == first
    assert later in sections[heading]
