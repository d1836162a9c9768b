"""Mistral, Devstral, Magistral and Ministral. The older ones write one JSON list of calls."""

from echodraft.chat.formats.definition import CallSyntax, Format, json_list

_NAMED = CallSyntax(
    "[TOOL_CALLS]",
    "json",
    "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    head=r"(?P<name>[^\s\[]+)\s*(\[CALL_ID\]\w*)?(\[ARGS\])?",
    sign="[ARGS]",
)
LISTED = json_list("[TOOL_CALLS]")
FORMAT = Format(
    "mistral",
    (r"\[TOOL_CALLS\]",),
    (_NAMED, LISTED),
    reasoning=(("[THINK]", "[/THINK]"), ("<think>", "</think>")),
    bare_calls=True,
)
