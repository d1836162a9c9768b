"""How each family writes one call, and a real server on a scripted model that says whatever a test wants."""

import json
import threading
from contextlib import contextmanager

import numpy as np
from scripted import END, SIZE, ScriptedBackend, runtime_on

from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.config.server import ServerConfig
from echodraft.protocols.responder import Responder, served_defaults
from echodraft.server.gate import Gate
from echodraft.server.generation import GenerationService
from echodraft.server.lifecycle import Server
from echodraft.server.listening import bound

SAVE = {
    "type": "object",
    "properties": {"body": {"type": "string"}, "copies": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["body", "copies"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "save", "description": "Save a note.", "parameters": SAVE}}
FORMATS = (
    "hermes",
    "qwen-xml",
    "llama",
    "mistral",
    "gemma4",
    "gpt-oss",
    "glm",
    "deepseek",
    "kimi",
    "granite",
    "lfm2",
    "minimax",
    "nemotron",
)


def call_in(format, body, copies=2):
    arguments = json.dumps({"body": body, "copies": copies}, ensure_ascii=False)
    keywords = f"body={json.dumps(body, ensure_ascii=False)}, copies={copies}"
    return {
        "hermes": f'<tool_call>\n{{"name": "save", "arguments": {arguments}}}\n</tool_call>',
        "qwen-xml": f"<tool_call>\n<function=save>\n<parameter=body>\n{body}\n</parameter>\n"
        f"<parameter=copies>\n{copies}\n</parameter>\n</function>\n</tool_call>",
        "llama": f'{{"name": "save", "parameters": {arguments}}}',
        "mistral": f"[TOOL_CALLS]save[ARGS]{arguments}",
        "gemma4": f'<|tool_call>call:save{{body:<|"|>{body}<|"|>,copies:{copies}}}<tool_call|>',
        "gpt-oss": f"<|channel|>commentary to=functions.save <|constrain|>json<|message|>{arguments}",
        "glm": f"<tool_call>save<arg_key>body</arg_key><arg_value>{body}</arg_value>"
        f"<arg_key>copies</arg_key><arg_value>{copies}</arg_value></tool_call>",
        "deepseek": f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="save">\n'
        f'<｜DSML｜parameter name="body" string="true">{body}</｜DSML｜parameter>\n'
        f'<｜DSML｜parameter name="copies" string="false">{copies}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.save:0<|tool_call_argument_begin|>"
        f"{arguments}<|tool_call_end|><|tool_calls_section_end|>",
        "granite": f'<|tool_call|>[{{"name": "save", "arguments": {arguments}}}]',
        "lfm2": f"<|tool_call_start|>[save({keywords})]<|tool_call_end|>",
        "minimax": f'<minimax:tool_call>\n<invoke name="save">\n<parameter name="body">{body}</parameter>\n'
        f'<parameter name="copies">{copies}</parameter>\n</invoke>\n</minimax:tool_call>',
        "nemotron": f'<TOOLCALL>[{{"name": "save", "arguments": {arguments}}}]</TOOLCALL>',
    }[format]


def m3_call(arguments):
    """MiniMax M3 puts a token before each tag."""
    call = f'<tool_call>\n<invoke name="save">{arguments}</invoke>\n</tool_call>'
    return call.replace("<", "]<]minimax[>[<")


def thought_in(format, text):
    return {
        "mistral": f"[THINK]{text}[/THINK]",
        "gemma4": f"<|channel>thought\n{text}<channel|>",
        "gpt-oss": f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant",
    }.get(format, f"<think>\n{text}\n</think>\n")


def template_for(format):
    """It shows everything, and ends with a byte by which the scripted model finds the start of its answer."""
    signs = thought_in(format, "") + call_in(format, "")
    return f"{{# {signs} #}}{{{{ tools | tojson }}}}{{{{ messages | tojson }}}}{{{{ reasoning_effort }}}}\x01"


class Actor:
    """A model that writes its answers in turn, byte by byte, and keeps its place where a grammar overrules it."""

    def __init__(self):
        self.answers, self.prompts = [], []

    def __call__(self, history):
        start = history.index(1) + 1 if 1 in history else len(history)
        if start == len(history) and 1 in history:
            self.prompts.append(bytes(history).decode())
            self.answer = [*self.answers.pop(0).encode(), END]
        row = np.linspace(1, 0, SIZE, dtype=np.float32)
        row[: ord("!")] = -9
        if 1 in history:
            row[self.answer[min(len(history) - start, len(self.answer) - 1)]] = 40
        return row


def acting(format, actor, n_ctx=16384):
    backend = ScriptedBackend(actor, n_ctx=n_ctx, max_rows=16384)
    return runtime_on(backend, chat_template=template_for(format), chat_format=format)


@contextmanager
def serving_in_process(runtime, **settings):
    """The settings are the server's own, and defaults for requests."""
    config = ServerConfig(port=0, **{name: settings.pop(name) for name in ServerConfig.model_fields.keys() & settings})
    responder = Responder(runtime, "scripted", served_defaults(runtime, RequestParams(**settings)), config)
    with bound(config) as (listener,):
        gate = Gate(config)
        server = Server(gate, [GenerationService(gate, responder, EngineConfig(general_corpus=False))])
        listener.listen()
        thread = threading.Thread(target=server.serve_on, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
