"""The server's own settings."""

import csv
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator
from typing_extensions import Self

from echodraft.config.settings import Flag, Settings, commas
from echodraft.util.paths import as_utf8
from echodraft.util.reading import read_text

ReasoningFormat = Literal["auto", "deepseek", "deepseek-legacy", "none"]


def _checked_keys(keys: list[str]) -> list[str]:
    """A source of keys that holds none is an error, since the server would otherwise answer anyone."""
    keys = [key.strip() for key in keys if key.strip()]
    if not keys:
        raise ValueError("it is empty. Give it a key, or leave it out to answer anyone.")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise ValueError("a key must be printable ASCII.")
    return keys


def _listed_keys(text: str) -> list[str]:
    """As in llama-server, a key that holds a comma is put in double quotes."""
    return _checked_keys(next(csv.reader(_checked_keys([text]), skipinitialspace=True)))


def _file_keys(file: str) -> list[str]:
    text = read_text(file) if file else ""
    return _checked_keys([line for line in text.splitlines() if not line.startswith("#")])


def _spec_types(text: str) -> list[str]:
    """As in llama-server, none cancels the types that are listed with it."""
    types = commas(text)
    for name in types:
        if name != "none" and not name.startswith(("draft", "ngram", "mtp", "eagle")):
            raise ValueError(f"it must be none, or a type that begins with draft- or ngram-, not {name!r:.40}.")
    return ["none"] if "none" in types else types


class ServerConfig(Settings):
    host: Annotated[
        list[str],
        Field(min_length=1),
        Flag(
            "--host",
            "Addresses to listen on, or Unix sockets that end in .sock. Default: 127.0.0.1.",
            env="LLAMA_ARG_HOST",
            parse=commas,
            usual=True,
        ),
    ] = ["127.0.0.1"]
    port: Annotated[
        int, Field(ge=0, le=65535), Flag("--port", "0 picks a free one.", env="LLAMA_ARG_PORT", usual=True)
    ] = 8080
    alias: Annotated[
        list[str],
        Flag(
            "-a --alias",
            "The model's names. Responses have the first in alphabetical order.",
            env="LLAMA_ARG_ALIAS",
            parse=lambda text: commas(as_utf8(text)),
            usual=True,
        ),
    ] = []
    tags: Annotated[list[str], Flag("--tags", "Labels for /v1/models.", env="LLAMA_ARG_TAGS", parse=commas)] = []
    verbose: Annotated[
        bool, Flag("-v --verbose --log-verbose", "Add each prompt, after its chat template, to OpenAI's whole replies.")
    ] = False
    api_keys: Annotated[
        list[str],
        Flag("--api-key", "Accepted keys.", env="ECHODRAFT_API_KEY LLAMA_API_KEY", parse=_listed_keys, usual=True),
        Flag("--api-key-file", "A file of accepted keys, one a line.", env="LLAMA_ARG_API_KEY_FILE", parse=_file_keys),
    ] = []
    ssl_key_file: Annotated[
        Path | None, Flag("--ssl-key-file", "Serve HTTPS with this PEM key.", env="LLAMA_ARG_SSL_KEY_FILE")
    ] = None
    ssl_cert_file: Annotated[
        Path | None, Flag("--ssl-cert-file", "Serve HTTPS with this PEM certificate.", env="LLAMA_ARG_SSL_CERT_FILE")
    ] = None
    api_prefix: Annotated[
        str,
        Field(pattern=r"^(/[\w.~-]+)*$"),
        Flag("--api-prefix", "A path before every route.", env="LLAMA_ARG_API_PREFIX"),
    ] = ""
    origins: Annotated[
        list[Annotated[str, AfterValidator(lambda origin: origin.rstrip("/"))]],
        Flag(
            "--allow-origin --cors-origins",
            "Web origins whose pages may call, or * for all.",
            env="LLAMA_ARG_CORS_ORIGINS",
            parse=commas,
        ),
    ] = []
    cors_methods: Annotated[
        list[str],
        Flag("--cors-methods", "The methods that allowed origins may use.", env="LLAMA_ARG_CORS_METHODS", parse=commas),
    ] = ["GET", "POST"]
    cors_headers: Annotated[
        list[str],
        Flag(
            "--cors-headers", "The headers that allowed origins may send.", env="LLAMA_ARG_CORS_HEADERS", parse=commas
        ),
    ] = ["*"]
    cors_credentials: Annotated[
        bool,
        Flag(
            "--cors-credentials/--no-cors-credentials",
            "Let allowed origins send credentials.",
            env="LLAMA_ARG_CORS_CREDENTIALS",
        ),
    ] = True
    queue: Annotated[int, Field(ge=0), Flag("--queue", "Requests that may wait; more are answered 429.")] = 64
    pace: Annotated[
        bool | None,
        Flag(
            "--pace/--no-pace",
            "Pad responses in size and time, and withhold timings. Default: pad only what leaves this machine.",
        ),
    ] = None
    pace_rate: Annotated[
        Annotated[float, Field(gt=0)] | Literal["strict"] | None,
        Flag("--pace-rate", "Pace, and end no sooner than at this many tokens a second, or strict for a safe rate."),
    ] = None
    reasoning_format: Annotated[
        ReasoningFormat,
        Flag(
            "--reasoning-format",
            "In chat completions, none puts thinking in the content, in <think> tags, and deepseek-legacy in both.",
            env="LLAMA_ARG_THINK",
        ),
    ] = "auto"
    skip_chat_parsing: Annotated[
        bool,
        Flag(
            "--skip-chat-parsing/--no-skip-chat-parsing",
            "Leave thinking and calls in the text.",
            env="LLAMA_ARG_SKIP_CHAT_PARSING",
        ),
    ] = False
    prefill_assistant: Annotated[
        bool,
        Flag(
            "--prefill-assistant/--no-prefill-assistant",
            "On llama-server's chat route, continue a last message from the assistant.",
            env="LLAMA_ARG_PREFILL_ASSISTANT",
        ),
    ] = True
    ui: Annotated[
        bool, Flag("--ui/--no-ui --webui/--no-webui", "Serve the chat page.", env="LLAMA_ARG_UI LLAMA_ARG_WEBUI")
    ] = True
    slots_route: Annotated[bool, Flag("--slots/--no-slots", "Serve /slots.", env="LLAMA_ARG_ENDPOINT_SLOTS")] = True
    log_file: Annotated[
        Path | None, Flag("--log-file", "Add the log of requests to this file too.", env="LLAMA_ARG_LOG_FILE")
    ] = None
    log_disable: Annotated[bool, Flag("--log-disable", "Log no requests.")] = False
    spec_types: Annotated[
        list[str],
        Flag(
            "--spec-type",
            "none turns drafting off. Any other of llama-server's types leaves each pass to take the drafts that pay.",
            env="LLAMA_ARG_SPEC_TYPE",
            parse=_spec_types,
        ),
    ] = []
    # These two decide how the other flags are read, so the command line acts on them first.
    escape: Annotated[
        bool, Flag("--escape/--no-escape -e", r"Read \n, \t, \xNN and the like in stop strings and DRY's breakers.")
    ] = True
    no_llama_config: Annotated[bool, Flag("--no-llama-config", "Do not read llama.cpp's config.ini.")] = False

    @property
    def drafts(self) -> bool:
        return set(self.spec_types) != {"none"}

    @property
    def hides_drafting(self) -> bool:
        """Whether to withhold everything that shows how well drafting went."""
        return bool(self.pace or self.pace_rate)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pace is False and self.pace_rate is not None:
            raise ValueError("--pace-rate cannot go with --no-pace.")
        if bool(self.ssl_key_file) != bool(self.ssl_cert_file):
            raise ValueError("TLS needs both --ssl-key-file and --ssl-cert-file.")
        return self


class HubConfig(Settings):
    """llama-server's flags for Hugging Face. In Python, use name:quant, HF_TOKEN and HF_HUB_OFFLINE."""

    hf_file: Annotated[
        str | None, Flag("-hff --hf-file", "The GGUF file to take from the -hf repository.", env="LLAMA_ARG_HF_FILE")
    ] = None
    hf_token: Annotated[str | None, Flag("-hft --hf-token", "A Hugging Face token. Default: HF_TOKEN.")] = None
    offline: Annotated[bool, Flag("--offline", "Use only models that are on disk.", env="LLAMA_ARG_OFFLINE")] = False
