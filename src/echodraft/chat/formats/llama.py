"""Llama 3, whose calls are JSON, and Llama 4, whose calls are Python."""

from echodraft.chat.formats.table import Format, Syntax

_JSON = Syntax("<|python_tag|>", "envelope", '{"name": "NAME", "parameters": ARGUMENTS}', between="; ")
_PYTHON = Syntax("<|python_start|>", "python", _JSON.written, closers=("<|python_end|>",), between="; ")
FORMAT = Format(
    "llama",
    (r"(?s)<\|(start_header_id|header_start)\|>.*ipython",),
    (_JSON, _PYTHON),
    ignored=("<|eom_id|>", "<|eot_id|>", "<|eom|>", "<|eot|>"),
    bare_calls=True,
)
