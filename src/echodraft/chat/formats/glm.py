"""GLM 4.5 and later."""

from echodraft.chat.formats.definition import CallSyntax, Format, Tags

_ARGUMENTS = Tags(
    "<arg_key>",
    "<arg_value>",
    "</arg_value>",
    ("</tool_call>",),
    "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    key=r"(?P<key>.*)</arg_key>\s*",
)
_CALL = CallSyntax(
    "<tool_call>", _ARGUMENTS, "<tool_call>NAMEARGUMENTS</tool_call>", head_ends=("<arg_key>", "</tool_call>")
)
FORMAT = Format("glm", ("<arg_key>",), (_CALL,), ignored=("<|user|>", "<|observation|>"))
