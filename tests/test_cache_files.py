"""Cache files: their format, damage to them, and the dynamic cache."""

import os
import random
import resource
import signal
import struct
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import ByteTokenizer

from echodraft import Drafter, EchodraftError
from echodraft.drafting.ngram_files import dynamic
from echodraft.drafting.ngram_files.cache import Cache, StoredOutput, VocabularyId, count_texts, pieces_of
from echodraft.drafting.ngram_files.count_table import CountArrays
from echodraft.drafting.ngram_files.counts import MAX_COUNT, Counts
from echodraft.drafting.ngram_files.storage import export_cache, merge_caches, open_cache, save_cache

CHEAP = [1 + 0.01 * k for k in range(9)]
WORDS = list(b"the cat sat on the mat; the cat sat on the hat. ")
TEXT = StoredOutput(np.array(WORDS, np.int32), 0)


def as_dict(counts):
    return dict(zip(map(tuple, counts.grams().tolist()), counts.counts.tolist(), strict=True))


@pytest.fixture
def path(tmp_path):
    tokenizer = ByteTokenizer()
    cache = Cache.of(list(count_texts([TEXT], [2, 4])), [], VocabularyId.of(tokenizer), pieces_of(tokenizer))
    save_cache(cache, tmp_path / "words.edc")
    return tmp_path / "words.edc"


def remember(drafter, tokens):
    request = drafter.start([1])
    request.extend(tokens)
    request.finish()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 1, 256, 65_535]) | st.sampled_from([0, 65_536, 2**21 - 1]), min_size=9, max_size=60),
    st.sampled_from([1, 2, 3, 4, 8]),
    st.sampled_from([1, 2047, 65_535, 2**24]),
)
def test_tables_hold_exact_counts(tokens, order, scale):
    expected = Counter(tuple(tokens[at : at + order + 1]) for at in range(len(tokens) - order))
    (counts,) = count_texts([StoredOutput(np.array(tokens, np.int32), 0)], [order])
    table = CountArrays.of(Counts(order, counts.keys, counts.counts * np.uint32(scale)))
    assert as_dict(table.counts()) == {gram: count * scale for gram, count in expected.items()}


def test_merged_counts_saturate():
    counts = Counts.of(np.array([[1, 2, 3]], np.int32), np.array([MAX_COUNT - 1]))
    assert as_dict(counts + counts + counts) == {(1, 2, 3): MAX_COUNT}


def test_the_first_format_still_opens_whole():
    fixture = ROOT / "tests/fixtures/format-1.edc"
    cache = open_cache(fixture, ByteTokenizer(), thorough=True)
    assert [as_dict(part) for part in cache.counts()] == [as_dict(part) for part in count_texts([TEXT], [2, 4, 8])]
    assert [(bytes(text.tokens.tolist()), text.lead) for text in cache.texts] == [(b"Q: a kept answer", 3)]
    assert cache.pieces()[ord("c")] == b"c"
    assert Drafter(CHEAP, static=fixture).start(list(b"the c")).draft(2) == list(b"at")


@pytest.mark.parametrize("rule", ["mixer", "classic"])
@pytest.mark.parametrize("role", ["static", "dynamic"])
def test_both_formats_serve_in_both_roles(path, rule, role):
    doubled = path.with_name("doubled")
    save_cache(merge_caches([path, path]), doubled)
    export_cache(open_cache(doubled), path.with_name("llama"))
    for file in (doubled, path.with_name("llama")):
        assert Drafter(CHEAP, rule=rule, **{role: file}).start(list(b"the c")).draft(1) == list(b"a")


def test_an_unrelated_corpus_costs_next_to_nothing(path):
    request = Drafter([1, 1.4, 1.8], static=path).start([1])
    drafted = 0
    for token in random.Random(0).choices(sorted(set(WORDS)), k=2000):
        drafted += len(request.draft(2))
        request.extend([token])
    assert drafted < 20


def test_every_cut_is_refused(path):
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(EchodraftError, match=r"words.edc is (cut off|empty)"):
            Drafter(static=path)


def test_a_flipped_byte_is_harmless_and_the_full_check_finds_it(path):
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ (0xFF if at % 3 else 0x10)]) + data[at + 1 :])
        with pytest.raises(EchodraftError, match=r"words\.edc"):
            open_cache(path, thorough=True)
        try:
            drafter = Drafter(CHEAP, static=path, rule="classic" if at % 2 else "mixer")
        except EchodraftError:
            continue
        request = drafter.start([])
        for token in WORDS:
            assert all(0 <= guess < 256 for guess in request.draft(8))
            request.extend([token])
        del drafter, request  # they map the file that is about to be written over


def test_tables_that_outputs_are_counted_into_are_checked_whole(path):
    data = bytearray((ROOT / "tests/fixtures/format-1.edc").read_bytes())
    data[20 + struct.unpack_from("<I", data, 12)[0] + 7] ^= 0x80  # where the first slot's followers begin
    path.write_bytes(data)
    with pytest.raises(EchodraftError, match="fails its checksum"):
        Drafter(static=path)


def test_a_newer_version_and_another_tokenizer_are_named(path, tokenizer):
    with pytest.raises(EchodraftError, match=r"another tokenizer \(258 tokens; this model has 49,152\)"):
        open_cache(path, tokenizer)
    path.write_bytes(path.read_bytes()[:8] + struct.pack("<I", 2) + path.read_bytes()[12:])
    with pytest.raises(EchodraftError, match="newer version"):
        open_cache(path)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([1, 2, -1, -1, 2, 3, 1], "cut off"),
        ([1, 2, -1, -1, 1, 3, 1, 4], "cut off"),
        ([1, -1, 2, -1, 1, 3, 1], "impossible"),
        ([1, 2, -1, -1, 1, 3, 0], "impossible"),
        ([1, 2, -1, -1, 1, -5, 1], "impossible"),
        ([1, 2, -1, -1, 1, 300, 1], "another tokenizer"),
        ([0x6C6C6548] * 9, "not a cache"),
    ],
)
def test_llama_cpp_files_are_checked_as_far_as_they_can_be(path, words, cause):
    path.write_bytes(np.array(words, np.int32).tobytes())
    with pytest.raises(EchodraftError, match=cause):
        open_cache(path, ByteTokenizer())


def test_the_dynamic_cache_is_private_bounded_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic, "MAX_TOKENS", 250)
    for start in (100, 200, 300):
        with Drafter(dynamic=tmp_path / "d.edc") as drafter:
            remember(drafter, range(start, start + 100))
    later = Drafter(CHEAP, dynamic=tmp_path / "d.edc")
    assert [later.start(range(start, start + 9)).draft(1) for start in (100, 200, 300)] == [[], [209], [309]]
    assert (tmp_path / "d.edc").stat().st_mode & 0o077 == 0


def test_a_llama_cpp_dynamic_cache_stays_one(path, monkeypatch):
    export_cache(open_cache(path), file := path.with_name("llama"))
    before = as_dict(open_cache(file).counts()[0])
    remember(Drafter(dynamic=file), [7, 8, 9])
    cache = open_cache(file)
    assert cache.llama_format
    assert as_dict(cache.counts()[1]) == before | {(1, 7, 8): 1, (7, 8, 9): 1}
    monkeypatch.setattr(dynamic, "MAX_LLAMA_COUNTS", 1)
    size = sum(len(part.keys) for part in cache.counts())
    remember(Drafter(dynamic=file), range(1000, 2000))
    assert sum(len(part.keys) for part in open_cache(file).counts()) == size


WRITER = """
import sys, echodraft
drafter = echodraft.Drafter(dynamic=sys.argv[1])
for index in range(int(sys.argv[3])):
    request = drafter.start([1])
    request.extend([int(sys.argv[2]), index] * 200)
    request.finish()
    drafter.save()
    print(flush=True)
"""


def writer(file, name, count, **options):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER, file, str(name), str(count)], stdout=subprocess.PIPE, **options
    )


def stored(file):
    return [tuple(text.tokens[1:3].tolist()) for text in open_cache(file, thorough=True).texts]


def test_two_processes_lose_nothing_of_each_other(tmp_path):
    for process in [writer(tmp_path / "d.edc", name, 30) for name in (7, 8)]:
        process.communicate()
    assert sorted(stored(tmp_path / "d.edc")) == [(name, index) for name in (7, 8) for index in range(30)]


def test_a_killed_writer_loses_nothing_that_it_saved(tmp_path):
    saved = set()
    for name in range(6):
        with writer(tmp_path / "d.edc", name, 10**6) as process:
            process.stdout.readline()
            time.sleep(random.Random(name).random() / 20)
            process.send_signal(signal.SIGKILL)
            saved |= {(name, index) for index in range(1 + len(process.stdout.readlines()))}
        assert saved <= set(stored(tmp_path / "d.edc"))


def test_a_full_disk_keeps_the_old_file(tmp_path):
    writer(file := tmp_path / "d.edc", 7, 3).communicate()
    before = file.read_bytes()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), len(before)))  # noqa: E731
    _, errors = writer(file, 8, 1, stderr=subprocess.PIPE, preexec_fn=limit).communicate()
    assert b"Nothing was changed" in errors
    assert file.read_bytes() == before
    assert not list(tmp_path.glob(".*.part"))


def test_a_folder_that_cannot_be_written_is_named_at_once(tmp_path, monkeypatch):
    with pytest.raises(EchodraftError, match="does not exist"):
        Drafter(dynamic=tmp_path / "missing/d.edc")
    monkeypatch.setattr(os, "access", lambda *_: False)  # the superuser can write anywhere
    with pytest.raises(EchodraftError, match="read-only"):
        Drafter(dynamic=tmp_path / "d.edc")
