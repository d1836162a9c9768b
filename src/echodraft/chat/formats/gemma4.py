"""Gemma 4. Its arguments are like JSON, with bare keys, and strings between quote tokens with no escapes."""

from echodraft.chat.formats.definition import CallSyntax, Format

QUOTE = '<|"|>'
CALL_END = "<tool_call|>"
_CALL = CallSyntax(
    "<|tool_call>",
    "gemma",
    "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    head=r"call:(?P<name>\S+)",
    head_ends=("{", "("),
    closers=(CALL_END,),
)
FORMAT = Format(
    "gemma4",
    (r"<\|tool_call>",),
    (_CALL,),
    reasoning=(("<|channel>thought", "<channel|>"),),
    ignored=(QUOTE, "<turn|>", "<|tool_response>"),
)
