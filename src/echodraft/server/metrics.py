"""What /metrics reports of generation."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from echodraft.decoding.generation import Stats
from echodraft.decoding.scheduler import Scheduler

_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)
_Counters = list[tuple[str, str, Callable[[Stats], float]]]
_LLAMA_COUNTERS: _Counters = [("tokens_predicted", "Tokens generated", lambda stats: stats.output_tokens)]
# These show how well the drafts and the prompt cache did.
_LLAMA_TIMINGS: _Counters = [
    ("prompt_tokens", "Prompt tokens prefilled", lambda stats: stats.prompt_tokens - stats.cached_tokens),
    ("prompt_tokens_cached", "Prompt tokens found in the prompt cache", lambda stats: stats.cached_tokens),
    ("prompt_seconds", "Time to first tokens", lambda stats: stats.first_token_s),
    ("tokens_predicted_seconds", "Time from first tokens to last", lambda stats: stats.decode_s),
    ("spec_decode_num_draft_tokens", "Drafted tokens sent to the model", lambda stats: stats.drafted),
    ("spec_decode_num_accepted_tokens", "Drafted tokens that the model accepted", lambda stats: stats.accepted),
]


class Metrics:
    def __init__(self, scheduler: Scheduler, *, shows_drafts: bool) -> None:
        self._scheduler, self._busy_s = scheduler, 0.0
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, shown: bool = True) -> Counter:
            return Counter(f"echodraft_{name}", text, registry=registry if shown else None)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"echodraft_{name}", text, buckets=buckets, registry=registry)

        self._busy = counter("busy_seconds", "Time spent running passes; scale on its rate")
        for name in ("echodraft_queue_depth", "llamacpp:requests_deferred"):
            Gauge(name, "Requests waiting for a slot", registry=registry).set_function(lambda: len(scheduler.waiting))
        for name in ("echodraft_running_requests", "llamacpp:requests_processing"):
            Gauge(name, "Requests in a slot", registry=registry).set_function(lambda: len(scheduler.running))
        self.outcomes = Counter("echodraft_requests", "Requests by how they ended", ["outcome"], registry=registry)
        self._first_token = histogram("first_token_seconds", "From arrival to the first token", _FIRST_TOKEN_BUCKETS)
        self._token = histogram("token_seconds", "Each request's mean time for a token after the first", _TOKEN_BUCKETS)
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached or not")
        self._output = counter("output_tokens", "Tokens generated")
        self._drafted = counter("drafted_tokens", "Drafted tokens sent to the model", shows_drafts)
        self._accepted = counter("accepted_tokens", "Drafted tokens that the model accepted", shows_drafts)
        # These keep the dashboards of llama-server working.
        shown = _LLAMA_COUNTERS + _LLAMA_TIMINGS if shows_drafts else _LLAMA_COUNTERS
        self._llama_counters = [
            (Counter(f"llamacpp:{name}", text, registry=registry), amount) for name, text, amount in shown
        ]

    def record(self, outcome: str, stats: Stats) -> None:
        self.outcomes.labels(outcome).inc()
        if stats.passes:
            self._first_token.observe(stats.first_token_s)
            self._prompt.inc(stats.prompt_tokens)
            for counter, amount in self._llama_counters:
                counter.inc(amount(stats))
        if stats.tokens_per_second:
            self._token.observe(1 / stats.tokens_per_second)
        self._output.inc(stats.output_tokens)
        self._drafted.inc(stats.drafted)
        self._accepted.inc(stats.accepted)

    def render(self) -> bytes:
        busy_s = self._scheduler.busy_s
        self._busy.inc(busy_s - self._busy_s)
        self._busy_s = busy_s
        return generate_latest(self._registry)
