"""LFM2 and LFM2.5, which write one Python list of calls, or JSON if the prompt asks for that."""

from echodraft.chat.formats.definition import CallSyntax, Format

_CALLS = CallSyntax(
    "<|tool_call_start|>",
    "python",
    "NAME(ARGUMENTS)",
    closers=("<|tool_call_end|>",),
    list_marks=("<|tool_call_start|>[", "]<|tool_call_end|>"),
    between=", ",
)
FORMAT = Format(
    "lfm2",
    (r"<\|tool_(call|list)_start\|>", r"(?s)List of tools: \[.*<\|im_start\|>"),
    (_CALLS,),
    ignored=("<|im_end|>",),
    bare_calls=True,
    calls_in_content=True,
)
