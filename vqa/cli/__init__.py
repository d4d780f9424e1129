"""The `vqa` command. Commands import torch only when they run."""

import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from inspect import BoundArguments

from cyclopts import App, CycloptsError, Parameter
from cyclopts.config import Dict

from vqa.cli import commands
from vqa.console import say
from vqa.errors import UserError
from vqa.training.settings import STARTER_DEFAULTS, read_settings

app = App(
    name="vqa",
    help="Train and evaluate visual question answering models that prune themselves.",
    version=lambda: version("btd-vqa"),
    default_parameter=Parameter(negative=(), consume_multiple=True),
    exit_on_error=False,
    print_error=False,
)
app.command(commands.prepare, sort_key=0)
app.command(commands.train, sort_key=1)
app.command(commands.evaluate, sort_key=2)
app.command(commands.score, sort_key=3)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        command, bound = _parse(arguments)
        command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        error.verbose = False
        say(f"Error: {error}")
        return 2
    except UserError as error:
        say(f"Error: {error}")
        return 1
    except OSError as error:
        say(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    return 0


def _parse(arguments: Sequence[str] | None) -> tuple[Callable[..., object], BoundArguments]:
    """Flags override a --config file, which overrides the starter set's defaults."""
    app.config = ()
    command, bound, _ = app.parse_args(arguments)
    if command is commands.train:
        path = bound.arguments.get("config")
        values = read_settings(path) if path else {}
        if not bound.arguments.get("data") and "data" not in values:
            values = {**STARTER_DEFAULTS, **values}
        app.config = Dict(values, source=str(path), use_commands_as_keys=False)
        command, bound, _ = app.parse_args(arguments)
    return command, bound
