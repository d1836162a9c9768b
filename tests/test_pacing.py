"""Responses that leave this machine are paced by default."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from families import serving_in_process
from fastapi import Request
from scripted import END, Rig, ScriptedBackend, runtime_on, says
from sdk_types import CHAT, MESSAGES, RESPONSES, whole
from stage import staged

from echodraft.chat.completion import outcome_of
from echodraft.chat.events import Finish, Text
from echodraft.chat.request import ChatRequest
from echodraft.decoding.generation import Outcome, Stats
from echodraft.protocols.wire import frame
from echodraft.server import pacing
from echodraft.server.exchange import EventGroup
from echodraft.server.peers import is_remote

PROMPT, ANSWER = "one, twö, three; one", ", twö, three; one" * 4
PROXIED = {"X-Forwarded-For": "192.0.2.7"}
NOTES = {"timings_per_token": True, "return_progress": True}


@pytest.mark.parametrize(
    ("client", "headers", "version", "remote"),
    [
        ("127.0.0.1", {"host": "127.0.0.1:8080"}, "1.1", False),
        ("::1", {"host": "localhost"}, "1.1", False),
        ("::ffff:127.0.0.1", {"host": "[::1]:8080"}, "1.1", False),
        ("192.0.2.7", {"host": "localhost"}, "1.1", True),
        ("192.0.2.7", {"x-forwarded-for": "127.0.0.1"}, "1.1", True),
        ("127.0.0.1", {"host": "llm.example"}, "1.1", True),
        ("127.0.0.1", {}, "1.0", True),
        *(("127.0.0.1", {name: "a"}, "1.1", True) for name in ("forwarded", "via", "x-real-ip", "x-forwarded-proto")),
    ],
)
def test_another_machine_or_a_proxy_is_remote(client, headers, version, remote):
    listed = [(name.encode(), value.encode()) for name, value in headers.items()]
    request = Request({"type": "http", "client": (client, 1), "headers": listed, "http_version": version})
    assert is_remote(request) == remote


def streams(route, body, **settings):
    """Return the events of a local stream, and of one through a proxy."""
    runtime = runtime_on(ScriptedBackend(says(PROMPT.encode(), [*ANSWER.encode(), END])))
    body = {"prompt": PROMPT, "max_tokens": 99, "temperature": 0, "stream": True, "cache_prompt": False} | body
    with serving_in_process(runtime, **settings) as url, httpx.Client(base_url=url, trust_env=False) as client:
        return [client.post(route, json=body, headers=each).text.split("\n\n")[:-1] for each in ({}, PROXIED)]


def parsed(events):
    return [json.loads(event.partition("data: ")[2]) for event in events if "data: {" in event]


@pytest.mark.parametrize("more", [{}, {"logprobs": 2}, NOTES])
def test_a_proxied_stream_has_events_of_one_size_and_every_field(more):
    local, remote = streams("/v1/completions", {"stream_options": {"include_usage": True}} | more)
    assert len(set(map(len, remote))) == 1 < len(set(map(len, local)))

    def told(events):
        choices = [choice for event in events for choice in event["choices"]]
        logprobs = [each for choice in choices if choice["logprobs"] for each in choice["logprobs"]["top_logprobs"]]
        fields = {name for event in events for name in (*event, *event.get("usage", ()), *event.get("timings", ()))}
        return "".join(choice["text"] for choice in choices), logprobs, fields

    assert told(parsed(remote)) == told(parsed(local))
    assert told(parsed(remote))[0] == ANSWER and parsed(remote)[-1]["timings"]["draft_n_accepted"] > 0


def test_llama_servers_stream_keeps_its_tokens_when_paced():
    remote = parsed(streams("/completion", {})[1])
    assert bytes(token for event in remote for token in event["tokens"]).decode() == ANSWER


def test_no_pace_turns_it_off():
    assert len(set(map(len, streams("/v1/completions", {}, pace=False)[1]))) > 1


class Clock:
    """Stands in for the event loop's, and delivers what the model made in each tick."""

    def __init__(self, monkeypatch, passes=None, last=0, plain_ticks=0):
        self.tick, self.passes, self.last = 0, passes or {}, last
        plain_end = (plain_ticks - 0.5) * pacing.TICK_S
        self.exchange = SimpleNamespace(pending=asyncio.Queue(), started=0, plain_end=plain_end)
        monkeypatch.setattr(pacing, "_until", self.until)
        monkeypatch.setattr(pacing, "_now", lambda: self.tick * pacing.TICK_S)

    async def until(self, started, tick):
        while self.tick < tick:
            self.tick += 1
            if self.tick in self.passes:
                self.exchange.pending.put_nowait(EventGroup([Text(self.passes[self.tick])], {}))
            if self.tick == self.last:
                self.exchange.pending.put_nowait(
                    EventGroup([Finish(Outcome("stop", Stats(), None, 0, 0, None, False))], {})
                )


def listen(clock, *, closing="", echoed_bytes=0, is_stopping=False):
    reply = SimpleNamespace(
        shows_tokens=False,
        echoed_bytes=echoed_bytes,
        opening=lambda: frame({}),
        chunk=lambda events: frame({"text": "".join(event.text for event in events)}),
        closing=lambda finish: [frame({"all": closing})],
    )

    async def pieces():
        pace = pacing.Pace(hides_drafting=False, is_stopping=lambda: is_stopping)
        return [(clock.tick, piece) async for piece in pace.frames(clock.exchange, reply, None)]

    ticks, sent = zip(*asyncio.run(pieces()), strict=True)
    assert len(set(map(len, sent))) == 1
    events = parsed(b"".join(sent).decode().split("\n\n"))
    assert "".join(event.get("text", "") for event in events) == "".join(clock.passes.values())
    return list(ticks)


@pytest.mark.parametrize(
    ("passes", "closing", "plain_ticks", "end"),
    [
        (dict.fromkeys(range(1, 7), "a"), "", 7, 7),
        ({2: "a"}, "", 40, 40),  # drafts saved 33 ticks
        ({2: "a" * 5000}, "", 7, 20),  # more text than the ticks had room for
        ({2: "a"}, "a" * 5000, 7, 12),  # a protocol that ends by repeating the text
    ],
)
def test_one_piece_goes_each_tick_to_the_very_end(monkeypatch, passes, closing, plain_ticks, end):
    assert listen(Clock(monkeypatch, passes, 7, plain_ticks), closing=closing) == list(range(end + 1))


def test_an_echo_of_the_request_takes_no_time_and_a_stopping_server_holds_nothing(monkeypatch):
    assert listen(Clock(monkeypatch, {2: "a"}, 7, 7), closing="a" * 50_000, echoed_bytes=50_000)[-1] <= 8
    assert listen(Clock(monkeypatch, {2: "a" * 5000}, 7, 400), is_stopping=True)[-1] == 7


@pytest.mark.parametrize(("length", "plain_ticks", "end"), [(10, 9, 9), (4000, 9, 9), (10, 30, 30), (10_000, 9, 20)])
def test_a_whole_responses_size_follows_from_its_duration(monkeypatch, length, plain_ticks, end):
    clock, watcher = Clock(monkeypatch, plain_ticks=plain_ticks), SimpleNamespace(done=lambda: False)
    answer = SimpleNamespace(request=ChatRequest(), reply=SimpleNamespace(echoed_bytes=0))
    sent = asyncio.run(pacing.Pace(hides_drafting=False).whole(b"1" * length, [clock.exchange], [answer], watcher))
    assert (clock.tick, len(sent), sent.rstrip()) == (end, 512 * end, b"1" * length)


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_proxied_whole_response_is_padded_and_still_json(route):
    for stage in staged("hermes"):
        local, remote = (stage.ask(route, "Quite so.", headers) for headers in ({}, PROXIED))
    assert local.content.endswith(b"}") and len(remote.content) % 512 == 0
    assert "Quite so." in remote.text and whole(remote).keys() == whole(local).keys()
    assert "no-transform" in remote.headers["cache-control"]


@pytest.mark.parametrize("draft", [True, False])
def test_the_time_that_drafts_saved_is_known(monkeypatch, draft):
    """A pass takes a second here, and 2% more for each drafted row, as the rig's cost curve has it."""
    rig, now = Rig(says(PROMPT.encode(), [*ANSWER.encode(), END])), [0.0]
    forward = rig.backend.forward

    def timed(batch):
        now[0] += 1 + 0.02 * batch.entries[0].drafted
        return forward(batch)

    rig.backend.forward = timed
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    handle = rig.runtime.submit(ChatRequest(PROMPT, draft=draft))
    stats = outcome_of(handle.result()).stats
    assert (stats.accepted > 30) == draft
    assert stats.decode_s + handle.saved_s == pytest.approx(len(ANSWER.encode()), rel=0.02)
