"""Kimi: JSON in K2, and in K3 elements made of open, close and separator tokens."""

from echodraft.chat.formats.definition import CallSyntax, Format, Tags

_K2 = CallSyntax(
    "<|tool_call_begin|>",
    "json",
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    head=r"(functions\.)?(?P<name>[^\s<]+?)(:\d+)?\s*<\|tool_call_argument_begin\|>",
    closers=("<|tool_call_end|>",),
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
_K3_ARGUMENTS = Tags(
    '<|open|>argument key="',
    "<|sep|>",
    "<|close|>argument<|sep|>",
    ("<|close|>call<|sep|>",),
    '<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>',
    key=r'(?P<key>[^"]*)"(\s+type="(?P<type>\w+)")?',
)
_K3 = CallSyntax(
    '<|open|>call tool="',
    _K3_ARGUMENTS,
    '<|open|>call tool="NAME" index="INDEX"<|sep|>ARGUMENTS<|close|>call<|sep|>',
    head=r'(?P<name>[^"]*)".*',
    head_ends=("<|sep|>",),
    section=("<|close|>response<|sep|><|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    sign="<|open|>",
    early_signs=("<|close|>response<|sep|><|open|>",),
)
_RESPONSE = "<|open|>response<|sep|>"
FORMAT = Format(
    "kimi",
    ("tool_calls_section_begin", r"<\|open\|>"),
    (_K2, _K3),
    reasoning=(
        ("<think>", "</think>"),
        ("<|open|>think<|sep|>", f"<|close|>think<|sep|>{_RESPONSE}"),
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        ("<|open|>think<|sep|>", _RESPONSE),
    ),
    ignored=(_RESPONSE, "<|close|>response<|sep|>", "<|open|>tools<|sep|>", "<|close|>message<|sep|>", "<|im_end|>"),
)
