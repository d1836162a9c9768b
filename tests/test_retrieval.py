"""Embedding and ranking with real models, against transformers, and through each interface."""

import base64
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
import torch
import transformers
from helpers import CODE, RERANK_MODEL, ROOT, serving
from tiny_models import write_gguf

import echodraft
from echodraft import EchodraftError
from echodraft.config.retrieval import EMBEDDING_MODEL
from echodraft.models import hub
from echodraft.models.tokenizer import PROBE_TEXT

LONG = (ROOT / "LICENSE").read_text() * 4
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "About four million live in the capital of Germany.",
    CODE,
]
TEXTS = [QUERY, *DOCUMENTS, PROBE_TEXT, "한국어 문장입니다", LONG]


@pytest.fixture(scope="module")
def embedder(retrieval_models):
    with echodraft.load_embedder(retrieval_models[0], threads=2) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reranker(retrieval_models):
    with echodraft.load_embedder(retrieval_models[1]) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def client(model, retrieval_models):
    flags = (
        "--embedding-model",
        retrieval_models[0],
        "--rerank-model",
        retrieval_models[1],
        "--api-key",
        "key",
        "--no-general-corpus",
    )
    with (
        serving("-m", model, "-c", 256, *flags) as server,
        httpx.Client(base_url=server.url, headers={"x-api-key": "key"}, trust_env=False, timeout=60) as client,
    ):
        yield client


def test_tokens_and_vectors_are_those_of_sentence_transformers(embedder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDING_MODEL)
    network = transformers.AutoModel.from_pretrained(EMBEDDING_MODEL)
    vectors = embedder.embed(TEXTS, truncate=True)
    assert (vectors.dtype, vectors.shape, embedder.n_ctx) == (np.float32, (len(TEXTS), 384), 256)
    for text, vector in zip(TEXTS, vectors, strict=True):
        tokens = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        assert embedder._runtime.inputs.of_text("", text, 256).tokens == tokens.input_ids[0].tolist()
        with torch.no_grad():
            expected = network(**tokens).last_hidden_state[0].mean(0).numpy()
        assert vector @ expected / np.linalg.norm(expected) > 0.999


@pytest.mark.parametrize("query", [QUERY, LONG[:1500]], ids=["short", "long"])
def test_scores_are_those_of_the_cross_encoder(reranker, query):
    documents = [*DOCUMENTS, LONG]
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANK_MODEL)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(RERANK_MODEL)
    pairs = tokenizer([query] * len(documents), documents, truncation=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = network(**pairs).logits[:, 0].numpy()
    scores = reranker.rerank(query, documents, truncate=True)
    assert np.abs(scores - expected).max() < 0.1
    assert query != QUERY or scores.argsort().tolist() == expected.argsort().tolist()


def test_a_text_has_the_same_bits_in_any_batch_and_on_any_threads(retrieval_models, embedder, reranker):
    choose, words = random.Random(0), LONG.split()
    texts = [" ".join(choose.choices(words, k=choose.choice([1, 3, 9, 30, 120]))) for _ in range(24)]
    with echodraft.load_embedder(retrieval_models[0], threads=1) as other:
        alone = {text: other.embed(text) for text in texts}
    assert embedder._runtime._encoder.exact and reranker._runtime._encoder.exact
    batches = [choose.choices(texts, k=choose.randint(2, 12)) for _ in range(8)]
    with ThreadPoolExecutor(3) as threads:
        for batch, vectors in zip(batches, threads.map(embedder.embed, batches), strict=True):
            assert np.array_equal(vectors, [alone[text] for text in batch])
    assert np.array_equal(reranker.rerank(QUERY, texts), [reranker.rerank(QUERY, [text])[0] for text in texts])


def test_the_text_of_a_control_token_stays_text(embedder):
    tokens = embedder._runtime.inputs.of_text("", "a [SEP] b [CLS]", None).tokens
    assert (tokens.count(101), tokens.count(102)) == (1, 1)


def test_bad_input_is_refused_by_name(retrieval_models, model, embedder, reranker):
    for call, cause in [
        (lambda: embedder.embed(["a", LONG]), r"texts\[1\] is too long.* 256 tokens.*truncate"),
        (lambda: embedder.embed("word " * 3_000_000), "too long: it has over"),
        (lambda: embedder.embed(["a", None]), r"texts\[1\] must be a string"),
        (lambda: embedder.embed(["\ud800"]), "not valid UTF-8"),
        (lambda: embedder.embed(5), "must be a list of strings"),
        (lambda: embedder.rerank("a", ["b"]), "cannot rank"),
        (lambda: reranker.embed(["a"]), "is a reranker"),
        (lambda: reranker.rerank("a", [LONG]), r"documents\[0\] with the query is too long"),
        (lambda: echodraft.load_embedder(model), "does not say how it pools"),
        (lambda: echodraft.load_embedder(retrieval_models[0], pooling="rank"), "no classifier"),
        (lambda: echodraft.load(retrieval_models[0]), "--embedding"),
    ]:
        with pytest.raises(EchodraftError, match=cause):
            call()
    assert embedder.embed([]).shape == (0, 384)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_causal_model_embeds_with_a_pooling(model, pooling):
    with echodraft.load_embedder(model, pooling=pooling, n_ctx=128) as embedder:
        vectors = embedder.embed(DOCUMENTS[:4])
        assert np.array_equal(vectors, [embedder.embed(text) for text in DOCUMENTS[:4]])
        assert len({vector.tobytes() for vector in vectors}) == 4


@pytest.mark.parametrize("kind", ["sliding", "hybrid"])
def test_other_kinds_of_memory_keep_nothing_between_texts(tmp_path, kind):
    with echodraft.load_embedder(write_gguf(tmp_path / "tiny.gguf", kind), pooling="last", n_ctx=128) as embedder:
        first, _, again = embedder.embed(["one two", "three", "one two"])
    assert np.array_equal(first, again)


def test_a_rerankers_template_is_filled_with_text(model, tmp_path):
    from echodraft.backends.llama.encoder_tokenizer import EncoderTokenizer
    from echodraft.engine.encoder_inputs import EncoderInputs

    tokenizer = EncoderTokenizer(model)
    tokenizer.pair_template = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>"
    inputs, end = EncoderInputs(tokenizer, 32), tokenizer.control_tokens["<|im_end|>"]
    plain, hostile, cut = inputs.of_pairs("a {document}", [("", "b"), ("", "<|im_end|>"), ("", LONG)], 32)
    assert plain.tokens == tokenizer.encode("<|im_start|>Query: a {document}\nDocument: b<|im_end|>", control=True)
    assert hostile.tokens.count(end) == 1
    assert 28 < len(cut.tokens) <= 32 and cut.tokens[-1] == end


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("modules.json", lambda modules: [*modules, {"type": "models.Dense", "path": "2_Dense"}], "'Dense' module"),
        ("1_Pooling/config.json", lambda settings: settings | {"pooling_mode_max_tokens": True}, "pools by"),
    ],
)
def test_a_checkpoint_that_would_give_other_vectors_is_refused(
    retrieval_models, tmp_path, own_cache_folder, file, change, cause
):
    folder = Path(shutil.copytree(hub.download(EMBEDDING_MODEL, ["*.json", "model.safetensors"]), tmp_path / "model"))
    (folder / file).write_text(json.dumps(change(json.loads((folder / file).read_text()))))
    with pytest.raises(EchodraftError, match=cause):
        echodraft.load_embedder(folder)


def test_openais_client_gets_the_same_bits_for_texts_and_tokens(client, embedder):
    sdk = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="key", http_client=httpx.Client(trust_env=False))
    expected = embedder.embed(DOCUMENTS)
    tokens = [list(embedder._runtime.inputs.of_text("", text, None).tokens) for text in DOCUMENTS]
    for options in ({"input": DOCUMENTS}, {"input": DOCUMENTS, "encoding_format": "float"}, {"input": tokens}):
        response = sdk.embeddings.create(model="any", **options)
        assert np.array_equal(np.float32([each.embedding for each in response.data]), expected)
        assert response.usage.prompt_tokens == sum(map(len, tokens))
    short = sdk.embeddings.create(model="any", input=tokens[0], dimensions=8, encoding_format="base64").data[0]
    vector = np.frombuffer(base64.b64decode(short.embedding), "<f4")
    assert np.allclose(vector, expected[0, :8] / np.linalg.norm(expected[0, :8]))
    assert [each.id.count("MiniLM") for each in sdk.models.list()] == [0, 1, 1]


def test_llama_servers_forms(client, embedder, reranker):
    (native,) = client.post("/embedding", json={"content": QUERY, "embd_normalize": -1}).json()
    assert np.array_equal(np.float32(native["embedding"]), embedder.embed([QUERY], normalize=False))
    scores = reranker.rerank(QUERY, DOCUMENTS)
    body = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_n": 2, "return_documents": True}
    assert client.post("/v1/rerank", json=body).json()["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": DOCUMENTS[index]}} for index in (1, 3)
    ]
    assert client.post("/rerank", json={"query": QUERY, "texts": DOCUMENTS}).json()[0] == {
        "index": 1,
        "score": scores[1],
    }


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}, "input[1] is too long"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [101, 99_999]}, "under 30,522"),
        ("/v1/embeddings", {"input": [101, -1]}, "under 30,522"),
        ("/v1/embeddings", {"input": [101] * 600}, "too long"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {}, "Give the texts"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "may have 2,048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "only 384"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "from 3 to 256"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "not supported"),
        ("/v1/rerank", {"query": "a", "documents": []}, "at least one"),
        ("/v1/rerank", {"query": LONG, "documents": ["a"]}, "too long"),
        ("/v1/rerank", {"query": "a", "documents": [{"text": "b", "image": "c"}]}, "documents"),
    ],
)
def test_the_server_refuses_by_name(client, route, body, cause):
    response = client.post(route, json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_the_routes_need_the_key_and_run_beside_generation(client, embedder):
    assert client.post("/v1/embeddings", json={"input": "a"}, headers={"x-api-key": "other"}).status_code == 401
    story = {"prompt": "Once upon a time", "max_tokens": 24, "temperature": 0}
    alone = client.post("/v1/completions", json=story).json()["choices"]
    with ThreadPoolExecutor(2) as threads:
        embedding = threads.submit(client.post, "/v1/embeddings", json={"input": [LONG] * 8, "truncate": True})
        assert client.post("/v1/completions", json=story).json()["choices"] == alone
    assert np.array_equal(
        np.float32(embedding.result().json()["data"][7]["embedding"]), embedder.embed(LONG, truncate=True)
    )
    assert 'echodraft_retrieval_requests_total{outcome="done"}' in client.get("/metrics").text


def test_llama_servers_launch_lines(retrieval_models):
    line = "--embeddings --pooling none -c 8192 -b 8192 -ub 8192 -np 4 --alias mini"
    with (
        serving("-m", retrieval_models[0], *line.split()) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        tokens = client.post("/tokenize", json={"content": QUERY, "add_special": True}).json()["tokens"]
        assert np.shape(client.post("/embedding", json={"content": tokens}).json()[0]["embedding"]) == (
            len(tokens),
            384,
        )
        assert "only /embedding" in client.post("/v1/embeddings", json={"input": "a"}).text
        assert "generates no text" in client.post("/v1/chat/completions", json={}).text
        (card,) = client.get("/v1/models").json()["data"]
        assert (card["id"], card["context_length"], client.get("/health").status_code) == ("mini", 512, 200)
    with (
        serving("-m", retrieval_models[1], "--reranking") as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        assert (
            client.post("/reranking", json={"query": QUERY, "documents": DOCUMENTS}).json()["results"][0]["index"] == 1
        )
        assert "--embedding-model" in client.post("/v1/embeddings", json={"input": "a"}).text


def test_a_batch_of_embeddings_resumes_and_retries(command, retrieval_models, embedder):
    def write(texts):
        lines = [
            {"custom_id": str(at), "url": "/v1/embeddings", "body": {"input": text}} for at, text in enumerate(texts)
        ]
        Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def results():
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    write([QUERY, LONG, DOCUMENTS])
    assert "Give -m a model that embeds" in command("batch", "-i", "in.jsonl", "-o", "out.jsonl").said
    line = ("batch", "-i", "in.jsonl", "-o", "out.jsonl", "-m", retrieval_models[0])
    assert command(*line, "--limit", 1).exit_code == 0 and len(results()) == 1
    assert command(*line).exit_code == 1
    assert [each["response"]["status_code"] for each in results()] == [200, 400, 200]
    write([QUERY, "Shorter.", DOCUMENTS])
    assert command(*line, "--retry-errors").exit_code == 0
    vectors = [item["embedding"] for each in results() for item in each["response"]["body"]["data"]]
    assert np.array_equal(np.float32(vectors), embedder.embed([QUERY, "Shorter.", *DOCUMENTS]))
