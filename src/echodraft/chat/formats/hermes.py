"""Hermes, Qwen2.5, Qwen3, SmolLM, Granite, and any model whose template knows nothing of tools."""

from echodraft.chat.formats.definition import CallSyntax, Format

CALL = CallSyntax(
    "<tool_call>",
    "envelope",
    '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    closers=("</tool_call>",),
    between="\n",
)
FORMAT = Format("hermes", ("<tool_call>",), (CALL,), ignored=("<|im_end|>",), bare_calls=True)
