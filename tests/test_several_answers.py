"""Several prompts in one request, and several answers to each, as the openai client asks for them."""

import numpy as np
import openai
import pytest
from families import serving_in_process
from scripted import END, SIZE, ScriptedBackend, runtime_on

HELLO = [{"role": "user", "content": "Hello"}]


def any_letter(history):
    if history[-1] == ord("!"):
        return np.full(SIZE, np.nan, np.float32)
    row = np.full(SIZE, -99, np.float32)
    row[ord("a") : ord("z")] = np.cos(np.arange(25) * sum(history))
    row[END] = -99
    return row


@pytest.fixture(scope="module", params=[None, True], ids=["at once", "paced"])
def client(request):
    runtime = runtime_on(ScriptedBackend(any_letter, slots=2))
    with (
        serving_in_process(runtime, pace=request.param, queue=4) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


def test_each_answer_is_what_its_prompt_and_the_next_seed_give_alone(client):
    def complete(prompt, seed, n=1):
        return client.completions.create(model="m", prompt=prompt, seed=seed, n=n, max_tokens=9)

    reply = complete(["one", "seven"], 7, 2)
    alone = [complete(prompt, seed).choices[0].text for prompt in ("one", "seven") for seed in (7, 8)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(alone))
    assert len(set(alone)) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 36)


def test_a_stream_holds_the_same_choices_under_one_id_and_one_usage(client):
    options = {"model": "m", "messages": HELLO, "seed": 1, "n": 2, "max_tokens": 9}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert [(each.message.role, each.message.content, each.finish_reason) for each in streamed.choices] == [
        ("assistant", each.message.content, "length") for each in whole.choices
    ]
    assert len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [whole.usage.total_tokens]


@pytest.mark.parametrize("stream", [False, True])
def test_one_answer_that_fails_ends_the_response(client, stream):
    with pytest.raises(openai.APIError, match="no usable logits"):
        list(client.completions.create(model="m", prompt=["a", "!", "b"], max_tokens=3, stream=stream))


def test_more_answers_than_could_ever_wait_are_refused_for_good(client):
    with pytest.raises(openai.BadRequestError, match="7 answers"):
        client.completions.create(model="m", prompt="a", n=7)
