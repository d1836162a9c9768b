"""Reading a command line that may have been written for llama.cpp."""

from collections.abc import Callable, Mapping
from typing import Any

from typer import Typer
from typer.core import TyperCommand

from echodraft.cli.arguments import LLAMA_NAMES, Argument, CommandLine, last_of, split_word, with_value
from echodraft.cli.settings import with_settings
from echodraft.util.errors import EchodraftError


class Command(TyperCommand):
    """Refuses llama.cpp's flags by their own names. Left alone, `-fa on` would be read as `-f a on`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = self.get_params(ctx)
        takes_value = _takes_value(options)
        line = CommandLine(args, takes_value)
        arguments: list[Argument] = []
        ignored: list[str] = []
        while line.words and line.words[0] != "--":
            word = line.words[0]
            argument = line.next_argument()
            if argument.name == "--help-all":
                for option in options:
                    option.hidden = False
                arguments.append(Argument("--help"))
            elif argument.name in takes_value:
                arguments.append(with_value(argument, line))
            elif argument.name in LLAMA_NAMES:
                arguments[:0] = self._take_foreign(ctx, argument, line, ignored)
            else:
                self._check_unknown(word, line)
                arguments.append(Argument(word))
        arguments[:0] = self._config_file_arguments(arguments, takes_value, ignored)
        escapes = last_of(arguments, "-e", "--escape", "--no-escape") != "--no-escape"
        words = [word for argument in arguments for word in argument.words(escapes=escapes)]
        rest = super().parse_args(ctx, [*words, *line.words])
        self._after_parsing(ignored)
        return rest

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        if any(getattr(option, "hidden", False) for option in self.params):
            formatter.write_paragraph()
            formatter.write_text("--help-all lists every option.")

    def _take_foreign(self, ctx: Any, argument: Argument, line: CommandLine, ignored: list[str]) -> list[Argument]:
        """Return what a flag of llama.cpp stands for. Any flag that is given takes precedence over that."""
        raise EchodraftError(
            f"{ctx.command_path} does not have llama.cpp's option {argument.name}. --help-all lists its own."
        )

    def _check_unknown(self, word: str, line: CommandLine) -> None:
        """The parser reads `-api-key=secret` as `-a pi-key=secret`."""
        name = split_word(f"-{word}").name
        if word.startswith("-") and name in line.takes_value:
            raise EchodraftError(f"{name} begins with two dashes.")

    def _config_file_arguments(
        self, given: list[Argument], takes_value: Mapping[str, bool], ignored: list[str]
    ) -> list[Argument]:
        """Return the arguments that files of settings add to those that are given."""
        return []

    def _after_parsing(self, ignored: list[str]) -> None:
        """`ignored` has the flags of llama.cpp that were accepted and have no effect."""


def _takes_value(options: list[Any]) -> dict[str, bool]:
    """Tell for each spelling of a command's options whether a value follows it."""
    takes_value = {}
    for option in options:
        for name in (*option.opts, *option.secondary_opts):
            if name.startswith("-"):
                takes_value[name] = not getattr(option, "is_flag", False)
    return takes_value


def add_command(app: Typer, command: Callable[..., None], kind: type[Command] = Command) -> None:
    """The list of commands shows the whole first line of each docstring."""
    app.command(cls=kind, short_help=(command.__doc__ or "").partition("\n")[0])(with_settings(command))
