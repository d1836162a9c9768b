"""Llama 3, whose calls are JSON, and Llama 4, whose calls are Python."""

from echodraft.chat.formats.definition import CallSyntax, Format

_JSON = CallSyntax(
    "<|python_tag|>", "envelope", '{"name": "NAME", "parameters": ARGUMENTS}', between="; ", sign="ipython"
)
_PYTHON = CallSyntax(
    "<|python_start|>",
    "python",
    "NAME(ARGUMENTS)",
    closers=("<|python_end|>",),
    list_marks=("<|python_start|>[", "]<|python_end|>"),
    between=", ",
)
FORMAT = Format(
    "llama",
    (r"(?s)<\|(start_header_id|header_start)\|>.*ipython",),
    (_JSON, _PYTHON),
    ignored=("<|eom_id|>", "<|eot_id|>", "<|eom|>", "<|eot|>"),
    bare_calls=True,
)
