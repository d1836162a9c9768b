"""Every field of the official SDKs' request types is taken or refused by name, and every reply is of their types."""

import json
import re

import anthropic
import openai
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as BetaMessageParams
from anthropic.types.message_create_params import MessageCreateParamsBase
from families import call_in, thought_in
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from sdk_types import CHAT, COMPLETIONS, MESSAGES, RESPONSES, checked, samples, streamed, whole
from stage import ASKING, BODY, HELLO, LIMIT, TOOLS, staged

from echodraft.config.request import RequestParams
from echodraft.protocols.api_error import ApiError
from echodraft.protocols.bodies import parse_body
from echodraft.protocols.responder import GENERATING
from echodraft.util.errors import EchodraftError

HEADERS = ("betas", "user_profile_id", "workspace_id")  # Anthropic's SDK does not send these in the body
REFUSALS = re.compile(
    # What needs other media, storage or a vendor's own service:
    r"type '(input_)?(image|image_url|audio|file|document|video_reference)'|nothing is stored|only OpenAI has"
    r"|option '(audio|modalities|moderation|conversation|previous_response_id|prompt|compaction|thread)'"
    # What a sample gives without the thing that it refers to or needs:
    r"|tools does not list|needs logprobs|fill-in-the-middle|tools\.0\.type: Field required"
)


@pytest.fixture(scope="module")
def stage():
    yield from staged("hermes")


def refusal_of(stage, route, body):
    """Most samples vary a message or a tool. Those are only translated, which is much quicker than an answer."""
    history = "input" if route == RESPONSES else "messages"
    if route != COMPLETIONS and not isinstance(given := body.get(history, []), str):
        body = body | {history: [*given, *HELLO]}
    if len(text := json.dumps(body)) > 140:
        try:
            parse_body(text.encode(), GENERATING[route], 512).requests(RequestParams())
        except (ApiError, EchodraftError) as error:
            return str(error)
    elif (reply := stage.ask(route, "", **{LIMIT.get(route, "max_tokens"): 1} | body)).status_code == 400:
        return reply.json()["error"]["message"]
    else:
        whole(reply)
    return None


@pytest.mark.parametrize(
    ("route", "kinds"),
    [
        (CHAT, [ChatParams]),
        (COMPLETIONS, [CompletionCreateParamsBase]),
        (RESPONSES, [ResponseCreateParamsBase]),
        (MESSAGES, [MessageCreateParamsBase, BetaMessageParams]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_field_of_a_request_is_taken_or_refused_for_a_known_reason(stage, route, kinds):
    given = (body | {"model": "m"} for kind in kinds for body in samples(kind, {}) if body.keys().isdisjoint(HEADERS))
    bodies = {json.dumps(body, sort_keys=True): body for body in given}
    refusals = {text: refusal for text, body in bodies.items() if (refusal := refusal_of(stage, route, body))}
    assert {refusal: text for text, refusal in refusals.items() if not REFUSALS.search(refusal)} == {}
    assert len(refusals) < len(bodies) / 2


@pytest.mark.parametrize("route", ASKING)
@pytest.mark.parametrize("limit", [12, 30, 110, 999])
@pytest.mark.parametrize("headers", [{}, {"Via": "1.1 proxy"}])
def test_reasoning_text_and_calls_are_of_the_sdks_types_wherever_they_are_cut(stage, route, limit, headers):
    answer = thought_in("hermes", "Let me see.") + "At once." + call_in("hermes", BODY)
    more = {CHAT: {"logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}}
    body = {"tools": TOOLS[route], LIMIT[route]: limit} | (more | {RESPONSES: {"top_logprobs": 1}}).get(route, {})
    whole(reply := stage.ask(route, answer, headers, **body))
    assert ("line \\" in reply.text) == (limit == 999)
    assert len(streamed(stage.ask(route, answer, headers, **body, stream=True))) > 2


def test_models_counts_and_errors_are_of_the_sdks_types(stage):
    (card,) = stage.http.get("/v1/models").json()["data"]
    for kind in (openai.types.Model, anthropic.types.ModelInfo):
        assert checked(kind, json.dumps(card)) == stage.http.get("/v1/models/any").json()
    assert [each.max_input_tokens for each in stage.anthropic.models.list()] == [16384]
    counts = {
        f"{MESSAGES}/count_tokens": (anthropic.types.MessageTokensCount, ASKING[MESSAGES]),
        f"{RESPONSES}/input_tokens": (openai.types.responses.InputTokenCountResponse, ASKING[RESPONSES]),
    }
    for route, (kind, body) in counts.items():
        assert checked(kind, stage.http.post(route, json=body).text)["input_tokens"] > len("Hello.")
    assert checked(openai.types.ErrorObject, json.dumps(stage.ask(CHAT, n=0).json()["error"]))["param"] == "n"
    assert (
        "messages" in checked(anthropic.types.ErrorResponse, stage.ask(MESSAGES, messages=[]).text)["error"]["message"]
    )
