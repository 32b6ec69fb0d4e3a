"""The `ictlens` command. Each subcommand parses its arguments, calls the library and prints."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from io import StringIO, TextIOWrapper

import typer

from ictlens.cli import (
    ask,
    check,
    compare,
    data,
    demo,
    eval,
    explore,
    fit,
    questions,
    report,
    reproduce,
    score,
    sweep,
    transfer,
)
from ictlens.core.errors import InputError
from ictlens.core.processes import is_main
from ictlens.core.version import __version__

_INTERRUPTED = 130

app = typer.Typer(
    help=f"ictlens {__version__}: fit ICT steering on a vision-language model, and score it honestly.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(check.check)
app.command()(ask.ask)
app.command()(explore.explore)
app.command()(questions.questions)
app.command()(fit.fit)
app.command("eval")(eval.evaluate)
app.command()(score.score)
app.command()(sweep.sweep)
app.command()(compare.compare)
app.command()(transfer.transfer)
app.command()(report.report)
app.command()(data.data)
app.command()(reproduce.reproduce)


def main(arguments: Sequence[str] | None = None) -> None:
    """Bad input, or a file that cannot be written, ends in one line and status 2."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, TextIOWrapper):  # a reply may hold what the terminal's encoding does not
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with nullcontext() if is_main() else redirect_stdout(StringIO()):
            app(arguments, prog_name="ictlens")
    except (InputError, OSError) as error:
        print(f"ictlens: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2)
    except SystemExit as ended:
        if ended.code == _INTERRUPTED:
            print("\nictlens: interrupted; finished work is kept, and the same command resumes", file=sys.stderr)
        raise
