"""Qwen3-Coder, Qwen3.5 and Nemotron 3."""

from echodraft.chat.formats import hermes
from echodraft.chat.formats.definition import CallSyntax, Format, Tags

_PARAMETERS = Tags(
    "<parameter=", ">", "</parameter>", ("</function>",), "<parameter=KEY>\nVALUE\n</parameter>\n", on_own_lines=True
)
_CALL = CallSyntax(
    "<tool_call>",
    _PARAMETERS,
    "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    head=r"<function=(?P<name>.*)",
    head_ends=(">",),
    closers=("</tool_call>",),
    between="\n",
)
FORMAT = Format("qwen-xml", ("<parameter=",), (_CALL, _CALL.unwrapped(), hermes.CALL), ignored=("<|im_end|>",))
