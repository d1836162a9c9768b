"""bench, verify, audit and the exactness probe."""

import json
import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from helpers import CODE, COMMAND, COPY_PROMPT, ROOT, refusal, report, run, serving
from scripted import SIZE, ScriptedBackend, noise
from tiny_models import write_gguf
from typer.testing import CliRunner

from echodraft import EchodraftError
from echodraft.backends.exactness import exact_rows
from echodraft.backends.llama.backend import LlamaBackend
from echodraft.backends.llama.kernels import ARITHMETIC
from echodraft.backends.tokenizers import open_tokenizer
from echodraft.chat.request import ChatRequest
from echodraft.cli.main import app
from echodraft.config.sampling import SamplingParams
from echodraft.tools.inputs.prompt_files import load_samples
from echodraft.tools.measure import audit, subjects
from echodraft.tools.measure.bench import Measured, copied_share, measure, summarise
from echodraft.tools.measure.bench_page import render_report
from echodraft.tools.measure.capacity import capacity, parse_mix
from echodraft.tools.measure.reference import Reference
from random_models.shapes import SHAPES, write_model

ROWS = [{"prompt": "café"}, {"messages": [{"role": "user", "content": "two\nlines"}]}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
# Its copy departs from the source, so that some drafts are rejected.
EDITED = f"{CODE}\n{CODE.replace('item', 'part')[:75]}"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "mine.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in (COPY_PROMPT, EDITED)))
    return tmp_path / "mine.jsonl"


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode("utf-8-sig"),
        ("\r\n\r\n".join(LINES) + "\r\n").encode(),
        "\n".join(LINES).encode("utf-16"),
        json.dumps(ROWS, indent=2).encode(),
        "\n".join(json.dumps({"custom_id": "a", "method": "POST", "body": row}) for row in ROWS).encode(),
        "\n".join(LINES * 2).encode(),
    ],
    ids=["mark", "crlf", "utf-16", "array", "batch", "repeats"],
)
def test_workloads_as_people_save_them(tmp_path, data):
    (tmp_path / "w.jsonl").write_bytes(data)
    assert [sample.prompt for sample in load_samples([tmp_path / "w.jsonl"])] == ["café", ROWS[1]["messages"]]


@pytest.mark.parametrize("row", ["{oops", "5", '{"id": 1}', '{"prompt": 7}', '{"messages": [{"content": "a"}]}'])
def test_a_bad_row_is_named_by_its_line(tmp_path, row):
    (tmp_path / "w.jsonl").write_text(f"{LINES[1]}\n\n{row}\n")
    with pytest.raises(EchodraftError, match=r"w\.jsonl, line 3"):
        load_samples([tmp_path / "w.jsonl"])


def test_a_workbook_is_refused_by_name_and_a_table_in_a_folder_may_be_in_a_code_page(tmp_path):
    (tmp_path / "w.csv").write_bytes("prompt\nDescribe the café on the corner.\n".encode("cp1252"))
    assert [sample.texts for sample in load_samples([tmp_path])] == [["Describe the café on the corner."]]
    (tmp_path / "w.xlsx").write_bytes(b"PK\x03\x04\x14\0\xff")
    with pytest.raises(EchodraftError, match="it is a workbook"):
        load_samples([tmp_path / "w.xlsx"])


def test_a_folder_of_texts(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo")
    (tmp_path / ".hidden").write_text("no")
    assert [(sample.workload, sample.texts) for sample in load_samples([tmp_path])] == [(tmp_path.name, ["one\ntwo"])]


@pytest.mark.parametrize(
    "data",
    [
        'id,prompt,temperature,max_tokens\n1,"café, ""x""\nnext",0.5,7\n2,b,,\n'.encode(),
        'Mail;;\r\n\r\nPrompt ;Temperature;Max tokens\r\n"café, ""x""\r\nnext";0,5;7\r\n;;\r\nb\r\n'.encode(
            "utf-8-sig"
        ),
        'max_tokens\tprompt\ttemperature\n7.0\t"café, ""x""\nnext"\t0.5\n\tb\t\n'.encode("utf-16"),
    ],
    ids=["commas", "semicolons and a title", "tabs"],
)
def test_each_row_of_a_table_is_a_prompt(tmp_path, data):
    (tmp_path / "emails.csv").write_bytes(data)
    found = [(sample.texts, sample.options) for sample in load_samples([tmp_path / "emails.csv"])]
    assert found == [(['café, "x"\nnext'], {"max_tokens": 7, "temperature": 0.5}), (["b"], {})]
    assert load_samples([tmp_path / "emails.csv"])[0].request(ChatRequest()).max_tokens == 7


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("from,body\na,b\n", "no column named prompt"),
        ('id,prompt\n1,a\n2,"b\n3,c\n', "line 3: not valid CSV"),
        ("id,prompt\n1,a, b\n", "line 2.*more cells"),
        ("id,prompt\n1,\n", "line 2.*prompt is empty"),
        ("prompt,prompt\na,b\n", "two columns"),
        ("id,prompt\n", "holds no prompts"),
    ],
)
def test_a_table_that_is_unclear_is_refused(tmp_path, text, cause):
    (tmp_path / "emails.csv").write_text(text)
    with pytest.raises(EchodraftError, match=cause):
        load_samples([tmp_path / "emails.csv"])


def test_a_rows_own_settings_go_before_the_commands_and_what_is_not_used_is_named(tmp_path, logged):
    own = {"max_tokens": 5, "temperature": 0.9, "stop": "x", "top_k": 3}
    rows = [{"prompt": "a", **own}, {"body": {"prompt": "a", "max_completion_tokens": 6, "n": 2}}, {"prompt": "a"}]
    (tmp_path / "w.json").write_text(json.dumps(rows))
    asked = ChatRequest(max_tokens=99, sampling=SamplingParams(temperature=0.1, seed=7))
    requests = [sample.request(asked) for sample in load_samples([tmp_path / "w.json"])]
    found = [
        (r.max_tokens, r.sampling.temperature, r.sampling.top_k, r.sampling.seed, [*r.stops.strings]) for r in requests
    ]
    assert found == [(5, 0.9, 3, 7, ["x"]), (6, 0.1, 0, 7, []), (99, 0.1, 0, 7, [])]
    assert "not using 'n'" in logged()


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("w.jsonl", '{"prompt": "a", "max_tokens": 12.0}', 12),
        ("w.jsonl", '{"prompt": "a", "max_tokens": NaN}', 99),
        ("w.csv", "prompt,max_tokens\na,1.2E+01", 12),
        ("w.csv", "prompt;max_tokens\na;1.000", None),
        ("w.csv", "prompt;max_tokens\na;1,000", None),
    ],
)
def test_a_limit_as_programs_export_it(tmp_path, name, text, limit):
    (tmp_path / name).write_text(text)
    (sample,) = load_samples([tmp_path / name])
    if limit:
        assert sample.request(ChatRequest(max_tokens=99)).max_tokens == limit
    else:
        with pytest.raises(EchodraftError, match="max_tokens"):
            sample.request(ChatRequest())


@pytest.mark.parametrize("url", [None, "http://ann:secret@127.0.0.1/v1"])
def test_the_page_has_no_answer_path_or_address_unless_asked(url):
    timing = subjects.Timing(9, 1.0, 2.0, [("a secret answer", "model")])
    rows = [Measured("mail", "secret/mail.jsonl, line 1", 0.5, {"plain": timing, "drafted": timing})]
    facts = {"model": "/home/secret/m.gguf", "url": url, "machine": "", "kernels": "", **summarise(rows)}
    assert "m.gguf" in (page := render_report(facts, rows)) and "secret" not in page
    assert all(text in render_report(facts, rows, quotes=True) for text in ("a secret answer", "secret/mail.jsonl"))


def test_the_page_numbers_the_workloads_that_are_named_after_files(tmp_path):
    (tmp_path / "layoffs.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "workload": "letters"}')
    subject = SimpleNamespace(modes=["plain", "drafted"], time=lambda *_: subjects.Timing(9, 1.0, 2.0, []))
    rows = list(measure(subject, load_samples([tmp_path / "layoffs.jsonl"])))
    facts = {"model": "m.gguf", "url": None, "machine": "", "kernels": "", **summarise(rows)}
    facts["capacity"] = capacity(facts["workloads"], {"layoffs": 0.5, "letters": 0.5}, None)
    page = render_report(facts, rows)
    assert "layoffs" not in page and "workload 1 25%" in page and "letters" in page
    assert "layoffs 25%" in render_report(facts, rows, quotes=True)


def test_copied_share():
    tokens = ['{"', "name", '":', ' "', "Ann", " Smith", '"}']
    assert copied_share(tokens, ["Write to Ann Smith."]) == 2 / 7
    assert copied_share(tokens, ["Write to Ann."]) == 0
    assert copied_share(tokens * 2, []) == 6 / 14


def test_capacity_adds_times_and_not_speeds():
    means = {"edit": (100, 1), "chat": (100, 4)}
    workloads = {name: {"modes": {"m": {"mean_tokens": t, "mean_seconds": s}}} for name, (t, s) in means.items()}
    found = capacity(workloads, parse_mix("edit=1,chat=1", means), price_per_hour=3.6)
    assert found["modes"]["m"] == pytest.approx(
        {"tokens_per_second": 40, "requests_per_hour": 1440, "cost_per_million_tokens": 25}
    )
    assert [point["modes"]["m"]["tokens_per_second"] for point in found["sweep"][::4]] == [25, 100]
    for bad in ("edit", "other=1", "edit=-1", "edit=0", "edit=nan"):
        with pytest.raises(EchodraftError, match="--mix"):
            parse_mix(bad, means)


def test_bench_includes_the_floor_and_escapes_its_page(model, tmp_path):
    (tmp_path / "w.jsonl").write_text(json.dumps({"prompt": "<script>alert(1)</script>\n" * 3, "workload": "<b>x"}))
    arguments = ("-f", tmp_path / "w.jsonl", "--limit", 1, "-n", 16, "--price", 1, "--report", tmp_path / "r.html")
    arguments += ("--report-text",)
    found = report("bench", "-m", model, "-c", 512, *arguments)
    assert list(found["workloads"]) == ["<b>x", "floor"]
    assert found["capacity"]["modes"]["drafted"]["cost_per_million_tokens"] > 0
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;b&gt;x" in page
    assert not any(text in page for text in ("<script", "<b>", "://"))


def test_the_page_is_written_though_nobody_reads_the_tables(tmp_path):
    (tmp_path / "emails.csv").write_text("prompt\nDear Ann\n")
    tiny = write_gguf(tmp_path / "tiny.gguf", "attention")
    command = [*COMMAND, "bench", "-m", tiny, "-f", "emails.csv", "-n", "2", "--limit", "1", "--report", "r.html"]
    with subprocess.Popen([*command, "--no-general-corpus"], cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "workload 1" in page and not any(text in page for text in ("emails", "Dear Ann", str(tmp_path)))


def test_an_interrupted_bench_keeps_what_it_measured(model, prompts, monkeypatch):
    time, calls = subjects.LocalModel.time, iter(range(3))
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return time(*arguments)

    monkeypatch.setattr(subjects.LocalModel, "time", interrupted)
    done = CliRunner().invoke(app, ["bench", "-m", str(model), "-c", "512", "-n", "4", "-f", str(prompts), "--json"])
    found = json.loads(done.stdout)
    assert (done.exit_code, found["complete"], len(found["prompts"])) == (130, False, 1)


def test_bench_of_a_server(model, prompts):
    with serving("-m", model, "-c", 512) as process:
        found = report("bench", "--url", process.url, "-f", prompts, "-n", 8, "--limit", 1)
    assert [row["drafted"]["tokens"] for row in found["prompts"]] == [8, 8]
    assert "Cannot reach" in refusal("bench", "--url", process.url)


def test_verify_against_a_reference(model, prompts, tmp_path):
    common, saved = ("verify", "-m", model, "-c", 1024), tmp_path / "reference.json"
    assert report(*common, "--exact", "-f", prompts, "-n", 24, "--temp", 0.7, "--save", saved)["same"] == 2
    assert run(*common, "--check", saved).returncode == 0
    reference = Reference.load(saved)
    reference.cases[1].tokens[3] += 1
    reference.save(saved)
    done = run(*common, "--check", saved, "--json")
    assert (done.returncode, json.loads(done.stdout)["results"][1]["change"]["position"]) == (1, 3)


def test_a_reference_is_checked_with_the_kernels_that_it_was_saved_under(model, prompts, tmp_path):
    common, saved = ("verify", "-m", model, "-c", 1024), tmp_path / "reference.json"
    report(*common, "--kernels", "stock", "--exact", "-f", prompts, "-n", 12, "--temp", 1.5, "--save", saved)
    first = {
        key: value for key, value in json.loads(saved.read_text()).items() if not key.startswith(("kern", "cache"))
    }
    saved.write_text(json.dumps(first | {"echodraft_reference": 1}))
    assert report(*common, "--check", saved)["kernels"].startswith("stock")


@pytest.mark.parametrize(
    ("weights", "saved", "excuse"),
    [
        ("Q4_K", {}, "round this model differently"),
        ("Q4_K", {"arithmetic": ARITHMETIC}, None),
        ("Q8_0", {}, "round this model differently" if ARITHMETIC > 3 else None),
        ("Q8_0", {"kernels": "stock", "temperature": 1.0}, "other random numbers"),
    ],
)
def test_a_change_since_release_0_1_fails_unless_it_was_meant(command, tmp_path, weights, saved, excuse):
    shape = replace(SHAPES["Llama-3.1-8B"], layers=1, width=256, feed_forward=256, heads=2, kv_heads=2, vocabulary=512)
    path = write_model(tmp_path / "tiny.gguf", replace(shape, types=(Type[weights],) * 2))
    reference = json.loads((ROOT / "tests/fixtures/reference-2.json").read_text())
    (tmp_path / "saved").write_text(json.dumps(reference | {"tokenizer": open_tokenizer(path).fingerprint} | saved))
    done = command("verify", "-m", path, "-c", 64, "--no-general-corpus", "--check", "saved")
    assert done.exit_code == (4 if excuse else 1)
    assert (excuse or "FAILED") in done.stdout


@pytest.mark.parametrize(("version", "kernels", "keys"), [(1, "stock", None), (2, "auto", "q8_0"), (3, "auto", "q8_0")])
def test_every_reference_format_still_opens(version, kernels, keys):
    reference = Reference.load(ROOT / f"tests/fixtures/reference-{version}.json")
    assert (reference.kernels, reference.cache_type_k) == (kernels, keys)
    assert (reference.seed, reference.cases[0].prompt, reference.cases[0].tokens) == (7, "Hi", [5, 2])


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("broken", [False, True])
def test_verify_fails_on_a_broken_rollback(model, prompts, monkeypatch, broken, kernels):
    if broken:  # rejected tokens stay in the KV cache
        lengths, truncate = {}, LlamaBackend.truncate

        def accept(backend, slot, rows):
            lengths[slot] += len(rows)
            return lengths[slot]

        def noting_length(backend, slot, length):
            lengths[slot] = truncate(backend, slot, length)
            return lengths[slot]

        monkeypatch.setattr(LlamaBackend, "accept", accept)
        monkeypatch.setattr(LlamaBackend, "truncate", noting_length)
    arguments = ["-m", str(model), "-c", "1024", "-n", "60", "-f", str(prompts), "--kernels", kernels, "--json"]
    done = CliRunner().invoke(app, ["verify", *arguments])
    assert (done.exit_code, json.loads(done.stdout)["passed"]) == (int(broken), not broken)


@pytest.mark.parametrize(
    ("rounds_otherwise", "rows"),
    [
        (lambda rows, held: False, None),
        (lambda rows, held: rows > 1, 1),
        (lambda rows, held: rows > 3, 3),
        (lambda rows, held: rows >= 32, 17),
        (lambda rows, held: rows == 1 and held > 512, 1),
    ],
)
def test_the_probe_finds_where_kernels_switch(rounds_otherwise, rows):
    backend = ScriptedBackend(lambda history: noise(history[-3:]), slots=2)
    forward = backend.forward

    def rounding(batch):
        output = forward(batch)
        if rounds_otherwise(batch.rows, len(backend.held[0])):
            return output._replace(logits=[logits + np.float32(1e-6) for logits in output.logits])
        return output

    backend.forward = rounding
    assert exact_rows(backend, SIZE) == rows


def test_the_classifier_finds_a_leak_only_where_there_is_one():
    features = np.random.default_rng(0).standard_normal((30, 2, 8))
    low, high = audit.wilson_interval(audit.cross_validate(features), 60)
    assert low < 0.5 < high
    features[:, 0, 3] += 4
    assert audit.wilson_interval(audit.cross_validate(features), 60)[0] > 0.8


def test_audit_listens_to_a_real_server(model):
    found = report("audit", "-m", model, "--pairs", 4, "-n", 12, "--settings", "on,remote")["settings"]
    assert found["on"]["responses"] == 8
    assert found["remote"]["mean_bytes"] > found["on"]["mean_bytes"]


def test_a_rows_tools_and_format_are_used_and_any_file_name_can_be_saved(model, tmp_path):
    asking = {"messages": [{"role": "user", "content": "Hi"}]}
    tools = {"tools": [{"type": "function", "function": {"name": "wave"}}], "tool_choice": "required"}
    shaped = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "xyzzy"}}}}
    (path := tmp_path / os.fsdecode(b"caf\xe9.jsonl")).write_text(json.dumps([asking | tools, asking | shaped]))
    common = ("-m", model, "-f", path, "-c", 512, "-n", 24)
    assert report("verify", *common, "--kernels", "stock", "--save", tmp_path / "saved.json")["passed"]
    texts = [open_tokenizer(model).decode(case.tokens) for case in Reference.load(tmp_path / "saved.json").cases]
    assert '"wave"' in texts[0] and texts[1].strip() == '"xyzzy"'
    assert report("verify", "-m", model, "-c", 512, "--check", tmp_path / "saved.json")["passed"]
    shown = report("bench", *common, "--limit", 1, "--report", tmp_path / "page.html", "--report-text")
    page = (tmp_path / "page.html").read_text()
    assert "caf" in page and shown["machine"] in page and shown["kernels"].rpartition(" ")[2] in page


@pytest.mark.parametrize(("count", "has_interval"), [(2, False), (7, False), (8, True)])
def test_too_few_prompts_give_no_interval(count, has_interval):
    timings = [
        {"plain": subjects.Timing(9, 1.0, 2.0, []), "drafted": subjects.Timing(9, 1.0, 1.0 + at, [], 4, 3)}
        for at in range(count)
    ]
    summary = summarise([Measured("edit", "", 0.5, each) for each in timings])["workloads"]["edit"]
    assert (summary["speedup"]["low"] is not None) == has_interval
    assert summary["modes"]["drafted"]["accepted"] == 3 * count
