"""The classic rule against its plain reference, and against llama.cpp's own tools."""

import os
import re
import shutil
import subprocess
from collections import defaultdict

import numpy as np
import pytest
from helpers import ROOT, report, run
from hypothesis import given, settings
from hypothesis import strategies as st

from echodraft import Drafter
from echodraft.drafting.ngram_files.cache import Cache, StoredOutput, count_texts
from echodraft.drafting.ngram_files.counts import Counts, by_order
from echodraft.drafting.ngram_files.storage import open_cache, save_cache
from echodraft.drafting.rules import ClassicRule

LAX = {1: (2, 66), 2: (2, 50), 3: (1, 50), 4: (1, 50)}
STRICT = {1: (4, 75), 2: (3, 66), 3: (2, 66), 4: (2, 66)}


def count(text):
    """Map each n-gram to its followers' counts, with the follower seen last at the end."""
    cache = defaultdict(dict)
    for at, token in enumerate(text):
        for order in range(1, min(at, 4) + 1):
            followers = cache[tuple(text[at - order : at])]
            followers[token] = followers.pop(token, 0) + 1
    return cache


def reference_next(text, context, dynamic, static):
    corpus = static.get(tuple(text[-2:]), {})
    for cache, thresholds in ((context, LAX), (dynamic, STRICT)):
        for order in range(min(len(text), 4), 0, -1):
            if followers := cache.get(tuple(text[-order:])):
                best = max(
                    reversed(followers), key=lambda t: (followers[t] * (100 * corpus.get(t, 0) or 1), followers[t])
                )
                samples, percent = thresholds[order]
                total = sum(followers.values())
                if total >= samples and 100 * followers[best] >= percent * total:
                    return best
    best = max(sorted(corpus), key=corpus.get, default=None)
    return best if sum(corpus.values()) >= 2 and 2 * corpus[best] >= sum(corpus.values()) else None


def reference_draft(text, dynamic, static, limit):
    context, draft = count(text), []
    while len(text) >= 2 and len(draft) < limit:
        if (token := reference_next(text + draft, context, dynamic, static)) is None:
            break
        draft.append(token)
    return draft


texts = st.lists(st.integers(0, 3), max_size=60)


@settings(max_examples=250, deadline=None, derandomize=True)
@given(texts, texts, texts, st.sampled_from([0, 70_000]))
def test_drafts_agree_with_the_reference(text, earlier, corpus, offset):
    text, earlier, corpus = ([token + offset for token in each] for each in (text, earlier, corpus))
    static = Cache.of(by_order(count_texts([StoredOutput(np.array(corpus, np.int32), 0)], [2])), [], None, {})
    drafter = Drafter([1.0] * 9, rule="classic")
    drafter._lookup.rule = ClassicRule(static, Cache(texts=[StoredOutput(np.array(earlier, np.int32), 0)]))
    request = drafter.start([])
    for length, token in enumerate(text, 1):
        request.extend([token])
        assert request.draft(8) == reference_draft(text[:length], count(earlier), count(corpus), 8)


@pytest.mark.parametrize(("rival", "draft"), [(2**29, [3]), (2**31 - 1, [])])
def test_huge_counts_do_not_overflow(tmp_path, rival, draft):
    grams = np.array([[1, 2, 3], [1, 2, 4], [1, 2, 5]], np.int32)
    for name, counts in (("static", [2**28, rival, 2**31 - 1]), ("dynamic", [2**31 - 1, 2**29])):
        save_cache(Cache.of([Counts.of(grams[: len(counts)], np.array(counts))], [], None, {}), tmp_path / name)
    assert Drafter([1, 1], tmp_path / "static", tmp_path / "dynamic", rule="classic").start([1, 2]).draft(1) == draft


@pytest.fixture
def tool(model):
    if not shutil.which("llama-lookup-create"):
        assert not os.environ.get("CI"), "CI must have llama.cpp's lookup tools on its path"
        pytest.skip("llama.cpp's lookup tools are not on the path")

    def call(name, *arguments):
        settings = [] if name == "merge" else ["-m", model, "-c", 512, "--no-escape"]
        done = subprocess.run([f"llama-lookup-{name}", *map(str, [*settings, *arguments])], capture_output=True)
        assert done.returncode == 0, done.stderr
        return {
            key: int(value) for key, value in re.findall(r"(n_\w+) += (\d+)\n", done.stderr.decode(errors="replace"))
        }

    return call


def test_files_and_replays_match_llama_cpp(tool, model, tmp_path):
    corpus, text, theirs, ours, exported, merged = (tmp_path / name for name in "abcdef")
    for path, folder in ((corpus, "decoding"), (text, "drafting/ngram_files")):
        sources = sorted((ROOT / "src/echodraft" / folder).glob("*.py"))
        path.write_text("".join(source.read_text("utf-8") for source in sources).strip(), "utf-8")
    tool("create", "-f", corpus, "-lcs", theirs)
    report("cache", "build", "-m", model, "-o", ours, corpus)
    (expected,), (built,) = open_cache(theirs).counts(), open_cache(ours).counts()
    assert np.array_equal(built.keys, expected.keys)
    assert np.array_equal(built.counts, expected.counts)

    assert run("cache", "export", ours, "-o", exported).returncode == 0
    tool("merge", exported, theirs, merged)
    assert np.array_equal(open_cache(merged).counts()[0].counts, 2 * expected.counts)
    upstream = tool("stats", "-f", text, "-lcs", exported, "--spec-draft-n-max", 8)
    for cache in (ours, theirs):
        replayed = report("replay", "-m", model, "-f", text, "--rule", "classic", "-c", 512, "-lcs", cache)
        assert replayed["n_predict"] == upstream["n_predict"]
        # Ties fall differently, and in so short a text that shows.
        assert replayed["n_drafted"] == pytest.approx(upstream["n_drafted"], rel=0.02)
        assert replayed["n_accept"] == pytest.approx(upstream["n_accept"], rel=0.02)
