"""Granite 3.1 to 3.3, which write one JSON list of calls. Granite 4 writes as Hermes does."""

from echodraft.chat.formats import hermes
from echodraft.chat.formats.definition import Format, json_list

FORMAT = Format(
    "granite",
    (r"<\|tool_call\|>",),
    (json_list("<|tool_call|>"), hermes.CALL),
    ignored=("<|end_of_text|>",),
    answer_tags=("<response>", "</response>"),
    bare_calls=True,
    calls_in_content=True,
)
