"""Refusing llama.cpp's short flags by their own names. Left alone, `-fa on` would be read as `-f a on`."""

from typing import Any

from typer.core import TyperCommand

from echodraft.errors import EchodraftError

_ADVICE = {
    "-fa": "Leave it out: flash attention is used wherever the model allows it.",
    "-hff": "Name the quantisation in -m, as in owner/model:Q4_K_M.",
    "-hft": "Set HF_TOKEN.",
    "-hfd": "Give the draft model's name to -md.",
    "-tb": "-t sets the threads for prompts too.",
    "-cnv": "The chat template is used unless --raw is given.",
}
_OTHERS = (
    "-b -ub -cb -nocb -kvu -nkvo -sm -ts -mg -dev -ot -cmoe -ncmoe -ngld -cd -td -ctkd -ctvd -mm -mu -sp -sps -st "
    "-sysf -co -cl -cram -ctk -ctv -ctxcp -hf -lcs -lcd -md -ngl -np -sys -fit -to"
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options: list[Any] = self.get_params(ctx)
        takes_value = {name: not getattr(each, "is_flag", False) for each in options for name in each.opts}
        is_value = False
        for argument in args[: args.index("--") if "--" in args else None]:
            if not is_value and argument not in takes_value and argument in (*_ADVICE, *_OTHERS.split()):
                advice = _ADVICE.get(argument, "--help lists those that it has.")
                raise EchodraftError(f"{ctx.command_path} does not have llama.cpp's option {argument}. {advice}")
            is_value = not is_value and takes_value.get(argument, False)
        return super().parse_args(ctx, args)
