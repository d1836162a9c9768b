"""Streams that leave this machine are paced by default."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from families import serving_in_process
from fastapi import Request
from scripted import END, ScriptedBackend, runtime_on, says

from echodraft.chat.events import Finish, Text
from echodraft.decoding.generation import Outcome, Stats
from echodraft.protocols.wire import frame
from echodraft.server import pacing
from echodraft.server.exchange import Parcel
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


@pytest.mark.parametrize("passes", [{2: "a" * 5000}, dict.fromkeys(range(1, 7), "a")])
def test_one_piece_goes_each_tick_and_the_end_waits_for_nothing(monkeypatch, passes):
    exchange, clock = SimpleNamespace(parcels=asyncio.Queue()), SimpleNamespace(tick=0)
    reply = SimpleNamespace(
        shows_tokens=False,
        opening=lambda: frame({}),
        chunk=lambda events: frame({"text": "".join(event.text for event in events)}),
        closing=lambda finish: [frame({})],
    )

    async def until(started, tick):
        if tick > clock.tick:
            clock.tick = tick
            finish = [Finish(Outcome("stop", Stats(), None, 0, 0, None, False))] * (tick == 7)
            exchange.parcels.put_nowait(Parcel([Text(passes[tick])] if tick in passes else finish, {}))

    async def listen():
        return [(clock.tick, piece) async for piece in pacing.Pace(discreet=False).frames(exchange, reply, None)]

    monkeypatch.setattr(pacing, "_until", until)
    ticks, pieces = zip(*asyncio.run(listen()), strict=True)
    assert (ticks[:7], set(ticks[7:]), len(set(map(len, pieces)))) == (tuple(range(7)), {7}, 1)
    assert "".join(event.get("text", "") for event in parsed(map(bytes.decode, pieces))) == "".join(passes.values())
