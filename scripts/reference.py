"""The manual's page of commands and settings. See scripts/write-reference."""

from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

from demur.cli import app
from demur.core.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
# An option that this many commands have in common is described only once.
FEWEST_SHARING = 3
INTRODUCTION = """\
# Commands and settings

`scripts/write-reference` writes this page from the source; `--help` shows the same text. Options
that several commands take are under [Shared options](#shared-options). One that ends in `...` can
be repeated. Each option also has a variable, such as `DEMUR_TRAIN_EPOCHS` for `demur train
--epochs`, or else the one that is named. `demur --version` prints the version."""


def page():
    commands = dict(commands_under(get_command(app), []))
    commands_by_option = defaultdict(list)
    for name, command in commands.items():
        for line in option_lines(name, command):
            commands_by_option[line].append(name)
    shared = {
        line: names for line, names in commands_by_option.items() if len(names) >= FEWEST_SHARING
    }

    parts = [INTRODUCTION, "## Commands"]
    for name, command in commands.items():
        own = [line for line in option_lines(name, command) if line not in shared]
        parts += [f"### {usage(name, command)}", command.help, "\n".join(own)]
    parts += ["## Shared options", *shared_lists(shared)]
    parts += ["## Settings", "These are environment variables.", "\n".join(setting_lines())]
    return "\n\n".join(part for part in parts if part) + "\n"


def commands_under(command, words):
    """Each command that can be run, with its name."""
    if not hasattr(command, "commands"):
        yield " ".join(words), command
        return
    for word, subcommand in command.commands.items():
        yield from commands_under(subcommand, [*words, word])


def usage(name, command):
    words = ["demur", name]
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            shown = parameter.metavar or parameter.name.upper()
            words.append(shown if parameter.required else f"[{shown}]")
    return f"`{' '.join(words)}`"


def option_lines(name, command):
    types = get_type_hints(command.callback)
    return [
        option_line(name, parameter, types[parameter.name])
        for parameter in command.params
        if parameter.param_type_name == "option" and not parameter.hidden
    ]


def option_line(command_name, option, annotation):
    shown = " / ".join(option.opts + option.secondary_opts)
    if not option.is_flag:
        shown += " " + (option.metavar or "|".join(choices(annotation)) or "VALUE")
    if option.multiple:
        shown += "..."

    sentences = [option.help] if option.help else []
    if option.required:
        sentences.append("Required.")
    elif option.default is not None and not option.is_flag:
        sentences.append(f"Default: {option.default}.")
    variable = option.envvar or variable_for(command_name, option.name)
    if variable != variable_for(command_name, option.opts[0].removeprefix("--")):
        sentences.append(f"(`{variable}`)")
    return f"- `{shown}`: {' '.join(sentences)}" if sentences else f"- `{shown}`"


def variable_for(command_name, option_name):
    return f"DEMUR_{command_name}_{option_name}".upper().replace("-", "_").replace(" ", "_")


def choices(annotation):
    """The words that a type allows, if it lists them."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in choices(part)]


def shared_lists(shared):
    """One list for each set of commands."""
    lines_by_commands = defaultdict(list)
    for line, names in shared.items():
        lines_by_commands[tuple(names)].append(line)
    for names, lines in lines_by_commands.items():
        yield f"For {', '.join(f'`{name}`' for name in names)}:"
        yield "\n".join(lines)


def setting_lines():
    for name, field in Settings.model_fields.items():
        shown = (Settings.model_config["env_prefix"] + name).upper()
        if words := choices(field.annotation):
            shown += "=" + "|".join(words)
        default = "" if field.default in (None, "", ()) else f" Default: {field.default}."
        yield f"- `{shown}`: {field.description}{default}"


if __name__ == "__main__":
    PAGE.write_text(page())
