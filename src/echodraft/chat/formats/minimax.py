"""MiniMax: JSON objects in M1, and a tag for each argument in M2."""

from echodraft.chat.formats.table import ENVELOPE, Format, Syntax, Tags

_PARAMETERS = Tags(
    "<parameter name=",
    ">",
    "</parameter>",
    ("</invoke>",),
    '<parameter name="KEY">VALUE</parameter>\n',
    key=r"""["']?(?P<key>.*?)["']?\s*""",
)
_M2 = Syntax(
    "<invoke name=",
    _PARAMETERS,
    '<invoke name="NAME">\nARGUMENTS</invoke>\n',
    head=r"""["']?(?P<name>.*?)["']?""",
    head_ends=(">",),
    section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
)
_M1 = Syntax(
    "<tool_calls>",
    "envelope",
    ENVELOPE,
    closers=("</tool_calls>",),
    list_marks=("<tool_calls>\n", "\n</tool_calls>"),
    between="\n",
)
FORMAT = Format(
    "minimax",
    ("<minimax:tool_call>", r"(?s)<tool_calls>.*<beginning_of_sentence>"),
    (_M2, _M1),
    ignored=("[e~[", "<end_of_sentence>"),
)
