"""MiniMax: JSON objects in M1, a tag for each argument in M2, and nested elements in M3."""

from echodraft.chat.formats.definition import ENVELOPE, CallSyntax, Format, Tags

NAMESPACE = "]<]minimax[>["  # the token before each of M3's tags
OPEN, CLOSE = f"{NAMESPACE}<", f"{NAMESPACE}</"
ITEM = "item"  # the name of an array's elements
_M3 = CallSyntax(
    f'{OPEN}invoke name="',
    "elements",
    f'{OPEN}invoke name="NAME">ARGUMENTS{CLOSE}invoke>\n',
    head_ends=('">',),
    section=(f"{OPEN}tool_call>\n", f"{CLOSE}tool_call>"),
    sign=NAMESPACE,
    early_signs=(NAMESPACE,),
)
_PARAMETERS = Tags(
    "<parameter name=",
    ">",
    "</parameter>",
    ("</invoke>",),
    '<parameter name="KEY">VALUE</parameter>\n',
    key=r"""["']?(?P<key>.*?)["']?\s*""",
)
_M2 = CallSyntax(
    "<invoke name=",
    _PARAMETERS,
    '<invoke name="NAME">\nARGUMENTS</invoke>\n',
    head=r"""["']?(?P<name>.*?)["']?""",
    head_ends=(">",),
    section=("<minimax:tool_call>\n", "</minimax:tool_call>"),
    sign="<minimax:tool_call>",
)
_M1 = CallSyntax(
    "<tool_calls>",
    "envelope",
    ENVELOPE,
    closers=("</tool_calls>",),
    list_marks=("<tool_calls>\n", "\n</tool_calls>"),
    between="\n",
)
FORMAT = Format(
    "minimax",
    ("<minimax:tool_call>", r"\]<\]minimax\[>\[", r"(?s)<tool_calls>.*<beginning_of_sentence>"),
    (_M2, _M1, _M3),
    reasoning=(("<think>", "</think>"), ("<mm:think>", "</mm:think>")),
    ignored=("[e~[", "<end_of_sentence>", "</mm:think>"),  # M3 begins with the last when it does not think
)
