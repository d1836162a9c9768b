"""What `bench` can time: a model of our own, or any OpenAI-compatible server."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import httpx
from httpx_sse import EventSource

from echodraft.chat.completion import outcome_of, steps_of
from echodraft.chat.request import ChatRequest
from echodraft.drafting.draft import SOURCES
from echodraft.engine.runtime import Runtime, Tenant
from echodraft.tools.inputs.samples import Sample, check_prompts
from echodraft.tools.measure.cores import CoreTime, CoreWatch
from echodraft.util.errors import EchodraftError


@dataclass(frozen=True)
class Timing:
    tokens: int
    first_token_s: float
    decode_s: float
    spans: list[tuple[str, str]]  # the output's text, with where each part came from
    drafted: int = 0
    accepted: int = 0
    cores: CoreTime | None = None  # not known of a server

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.spans)


class Subject(Protocol):
    modes: Sequence[str]

    def time(self, sample: Sample, mode: str) -> Timing: ...


class LocalModel:
    """With a draft model or head, "drafted" is both it and lookup. Each mode learns apart from the others.

    `stock` is the same model on llama.cpp's kernels, for a mode of that name, which does not draft. Both must have been
    given the same number of threads.
    """

    def __init__(
        self, runtime: Runtime, base_request: ChatRequest, samples: Sequence[Sample], stock: Runtime | None = None
    ) -> None:
        self._runtime = runtime
        self._base_request = base_request
        self._stock = stock
        self._lookups = {"stock": stock.lookup} if stock else {}
        self._lookups["plain"] = runtime.lookup
        if runtime.info.draft_sources:
            self._lookups |= {"lookup-only": runtime.lookup.fork(), "model-only": runtime.lookup.fork(without=SOURCES)}
        self._lookups["drafted"] = runtime.lookup
        self.modes: Sequence[str] = tuple(self._lookups)
        self._threads = max(runtime.config.threads or 1, runtime.config.batch_threads or 1)
        check_prompts(runtime, base_request, samples)

    def time(self, sample: Sample, mode: str) -> Timing:
        request = replace(
            sample.request(self._base_request),
            draft=mode not in ("stock", "plain"),
            draft_model=mode != "lookup-only",
            cold=True,
        )
        if mode == "model-only":
            request = replace(request, prediction=None)
        runtime = self._stock if self._stock and mode == "stock" else self._runtime
        prepared = runtime.prepare(request, Tenant(None, self._lookups[mode]))
        watch = CoreWatch(self._threads)
        events = runtime.submit(prepared).result()
        cores = watch.stop()
        stats = outcome_of(events).stats
        spans = list(runtime.spans(steps_of(events)))
        return Timing(
            stats.output_tokens, stats.first_token_s, stats.decode_s, spans, stats.drafted, stats.accepted, cores
        )


class RemoteModel:
    """Our own server can be asked not to draft. Any other is measured as it is configured."""

    def __init__(self, url: str, model: str | None, api_key: str | None, base_request: ChatRequest) -> None:
        if not url.startswith(("http://", "https://")):
            raise EchodraftError(
                f"--url must begin with http:// or https://, as in http://127.0.0.1:8080/v1, not {url!r}."
            )
        self._url = url
        self._base_request = base_request
        try:
            base = httpx.URL(url.rstrip("/"))
            headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
            self._client = httpx.Client(
                base_url=base.join("/v1") if base.path == "/" else base, headers=headers, timeout=600
            )
            listing = self._client.get("models")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise EchodraftError(f"Cannot reach {url}: {error}.") from None
        try:
            card = dict(listing.json()["data"][0])
        except (ValueError, LookupError, TypeError):
            card = {}
        if not (model or card):
            raise EchodraftError(f"{url} did not list its models (status {listing.status_code}). Check it, or give -m.")
        self.name = model or str(card.get("id"))
        self.modes: Sequence[str] = ("plain", "drafted") if card.get("owned_by") == "echodraft" else ("server",)

    def time(self, sample: Sample, mode: str) -> Timing:
        route = "completions" if isinstance(sample.prompt, str) else "chat/completions"
        texts = []
        arrivals = []
        tokens = 0
        counts: dict[str, Any] = {}
        started = time.perf_counter()
        try:
            with self._client.stream("POST", route, json=self._body(sample, mode)) as response:
                if not response.is_success:
                    raise EchodraftError(
                        f"{sample.place}: {self._url} answered {response.status_code}: {response.read()!r:.300}"
                    )
                for event in EventSource(response).iter_sse():
                    if event.data not in ("", "[DONE]"):
                        chunk = event.json()
                        text, count = _read_chunk(chunk)
                        tokens = count or tokens
                        counts = dict(chunk.get("timings") or counts)
                        if text:
                            texts.append(text)
                            arrivals.append(time.perf_counter() - started)
        except (httpx.HTTPError, LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
            raise EchodraftError(f"{sample.place}: the stream from {self._url} broke: {error!r:.300}") from None
        arrivals = arrivals or [time.perf_counter() - started]
        drafted = _count(counts, "draft_n")
        accepted = _count(counts, "draft_n_accepted")
        spans = [(word, "model") for word in re.findall(r" ?\w+|\W", "".join(texts))]  # its tokens are not known
        return Timing(tokens or len(texts), arrivals[0], arrivals[-1] - arrivals[0], spans, drafted, accepted)

    def _body(self, sample: Sample, mode: str) -> dict[str, Any]:
        sampling = self._base_request.sampling
        body = {
            "model": self.name,
            sample.prompt_field: sample.prompt,
            "max_tokens": None if "max_completion_tokens" in sample.options else self._base_request.max_tokens,
            "temperature": sampling.temperature,
            "seed": sampling.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            "prediction": sample.prediction and {"type": "content", "content": sample.prediction},
            "draft": False if mode == "plain" else None,
            **sample.options,
        }
        return {name: value for name, value in body.items() if value is not None}


def _count(timings: dict[str, Any], name: str) -> int:
    value = timings.get(name)
    return value if isinstance(value, int) else 0


def _read_chunk(chunk: dict[str, Any]) -> tuple[str, int]:
    if "error" in chunk:
        raise LookupError(chunk["error"])
    choice = (chunk.get("choices") or [{}])[0]
    delta = choice.get("delta") or {}
    text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""
    for call in delta.get("tool_calls") or ():
        text += "".join(filter(None, (call.get("function") or {}).values()))
    return str(text), int((chunk.get("usage") or {}).get("completion_tokens") or 0)
