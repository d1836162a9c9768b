"""gpt-oss. Its output is Harmony messages, whose headers name a channel and, for a call, a recipient."""

from echodraft.chat.formats.definition import CallSyntax, Format

CONTROLS = ("<|start|>", "<|channel|>")
HEADER_OPENERS = (*CONTROLS, "to=")
BODY = "<|message|>"
ANALYSIS = "<|channel|>analysis"  # in the header of reasoning
ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CALL = CallSyntax(
    "to=functions.",
    "json",
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    head=r"to=functions\.(?P<name>[^\s<]+)",
    early_signs=("<|start|>assistant to", "<|channel|>commentary to", "<|channel|>analysis to"),
)
FORMAT = Format(
    "gpt-oss",
    (r"<\|channel\|>",),
    (_CALL,),
    reasoning=(("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),),
    ignored=ENDS,
    answer_opener="<|channel|>final<|message|>",
    channels=True,
)
