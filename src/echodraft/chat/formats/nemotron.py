"""Nemotron Nano 2 and Llama-Nemotron, which write one JSON list of calls. Nemotron 3 writes as Qwen3-Coder does."""

from echodraft.chat.formats.definition import Format, json_list

FORMAT = Format(
    "nemotron", ("<TOOLCALL>",), (json_list("<TOOLCALL>", "</TOOLCALL>"),), ignored=("<SPECIAL_12>",), bare_calls=True
)
