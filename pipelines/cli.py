"""The `turnmill` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from turnmill.core.errors import TurnmillError, disk_error
from turnmill.core.terminal import plain, say
from turnmill.pipelines.commands.arguments import BEAM_FLAGS
from turnmill.pipelines.commands.batch import batch
from turnmill.pipelines.commands.export import export
from turnmill.pipelines.commands.exposure import exposure
from turnmill.pipelines.commands.preview import preview
from turnmill.pipelines.commands.remove import remove
from turnmill.pipelines.commands.run import run
from turnmill.pipelines.commands.show import show
from turnmill.pipelines.commands.verify import verify
from turnmill.pipelines.commands.watch import watch
from turnmill.pipelines.process import is_debugging, set_up_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings=BEAM_FLAGS)(run)
app.command(context_settings=BEAM_FLAGS)(watch)
app.command()(preview)
app.command()(show)
app.command()(batch)
app.command()(exposure)
app.command()(remove)
app.command()(verify)
app.command()(export)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"turnmill {version('turnmill')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn conversation logs into training data, and know exactly what the model sees."""


def main() -> None:
    set_up_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks the text's script
    try:
        app(prog_name="turnmill")
    except (TurnmillError, OSError) as error:
        if is_debugging():
            raise
        known = error if isinstance(error, TurnmillError) else disk_error(error)
        print(f"Error: {plain(str(known))}", file=sys.stderr)
        sys.exit(known.exit_code)
