"""The `echodraft` command: its subcommands, and how it ends on bad input."""

import io
import os
import signal
import sys

import typer

from echodraft.cli import audit, batch, bench, cache, chat, demo, edit, generate, learn, models, replay, serve, verify
from echodraft.cli.command import Command, add_command
from echodraft.cli.options import Version
from echodraft.cli.output import printable, show_log
from echodraft.cli.serve_command import ServeCommand
from echodraft.util.errors import EchodraftError

app = typer.Typer(
    help="Generate faster whenever a model's output repeats text it has seen.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
_EVERYDAY_COMMANDS = (demo.demo, chat.chat, generate.generate, edit.edit, batch.batch, serve.serve, models.models)
for command in (*_EVERYDAY_COMMANDS, learn.learn, bench.bench, verify.verify, audit.audit, replay.replay):
    add_command(app, command, ServeCommand if command is serve.serve else Command)
app.add_typer(cache.app, name="cache", short_help=cache.app.info.help)


@app.callback()
def _common(version: Version = False) -> None:
    show_log()


def main() -> None:
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):  # the locale describes a terminal, and says nothing of a file or pipe
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)
    # Idle BLAS threads spin on the cores that the model needs, and our own matrices are tiny.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="echodraft")
    except EchodraftError as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError:
        sys.exit("error: Out of memory. Try a smaller model, context or input.")
    except OSError as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
