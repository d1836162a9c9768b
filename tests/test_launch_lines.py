"""llama-server's flags and variables, given to `echodraft serve`."""

import os
import re
import shlex
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
from families import Actor, acting, serving_in_process, thought_in
from helpers import serving
from llama_sources import llama_sources
from tiny_models import write_gguf

from echodraft.cli.llama_flags import PRESETS, llama_flags
from echodraft.config.engine import EngineConfig
from echodraft.config.request import RequestParams
from echodraft.config.retrieval import RetrievalConfig
from echodraft.config.server import HubConfig, ServerConfig
from echodraft.server.listening import bound
from echodraft.util.errors import EchodraftError

HELLO = {"messages": [{"role": "user", "content": "Hello."}]}
OURS = [
    flag for kind in (EngineConfig, RequestParams, ServerConfig, RetrievalConfig, HubConfig) for _, flag in kind.flags()
]


@pytest.fixture
def launch(command, monkeypatch, tmp_path):
    """Runs a line up to where it would serve, and returns the settings that it came to."""
    model, served = write_gguf(tmp_path / "tiny.gguf", "attention"), []
    monkeypatch.setattr("echodraft.server.lifecycle.Server.serve_on", lambda server, _: served.extend(server.services))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    os.environ["XDG_CONFIG_HOME"] = os.environ["APPDATA"] = str(tmp_path)
    Path("llama.cpp").mkdir()
    Path("keys").write_text("# staff\nann\n\nbob\n")
    Path("none").write_text("# staff\n")

    def run(line):
        variables, _, flags = line.replace("MODEL.gguf", str(model)).rpartition("serve")
        os.environ.update(each.split("=", 1) for each in shlex.split(variables))
        done = command("serve", "--port", 0, "--no-general-corpus", *shlex.split(flags))
        if done.exit_code:
            return done.said, {}
        responder = served.pop().responder
        return done.said, {**dict(responder.runtime.config), **dict(responder.config), **dict(responder.defaults)}

    return run


def test_every_flag_and_variable_of_llama_server_is_in_one_class():
    classes = [(flag.spellings, flag.env.split()) for flag in OURS]
    classes += [([*flag.on, *flag.off], [flag.variable]) for flag in llama_flags()]
    names = [*(name for spellings, _ in classes for name in spellings), *PRESETS, "-h", "--help", "--version"]
    variables = {"HF_TOKEN", "MTMD_BACKEND_DEVICE", *(name for _, each in classes for name in each)}
    assert len(names) == len(set(names))
    values = {name: len(flag.values) for flag in llama_flags() for name in flag.on}
    (source,), checked = llama_sources(r"common/arg\.cpp").values(), 0
    for option in source.decode().split("add_opt(common_arg(")[1:]:
        only, never = (re.search(rf"set_{kind}\(\{{(.*?)\}}", option, re.DOTALL) for kind in ("examples", "excludes"))
        if (only and not re.search("SERVER|COMMON", only[1])) or (never and "SERVER" in never[1]):
            continue
        spellings = re.findall(r'"(-[^"]+)"', re.search(r"\{.*?\},\s*(\{.*?\})?", option, re.DOTALL)[0])
        assert set(spellings) <= set(names)
        assert set(re.findall(r'set_env\("(\w+)"', option)[:1]) <= variables
        taken = re.search(r"\[&?\]\(common_params &(.*?)\)", option)[1]
        assert values.get(spellings[0]) in (None, taken.count(",") - taken.count("bool")), spellings
        checked += 1
    assert checked > 250


@pytest.mark.parametrize(
    ("line", "expected", "ignored"),
    [
        (
            "serve -m MODEL.gguf -c 512 --jinja -ngl 99 -fa on -sm row --temp 0.6 --presence-penalty 1.5 -n 64 "
            "--no-context-shift",
            {"n_ctx": 512, "temperature": 0.6, "presence_penalty": 1.5, "max_tokens": 64, "split_mode": "row"},
            "--jinja --no-context-shift",
        ),
        (
            """serve --model=MODEL.gguf --threads -1 -ot .ffn_.*_exps.=CPU --prio 3 -s -1 -fa --top_k 20 -ngl auto
            -ts 1,1 --rope-scale 4 --mirostat 0
            --samplers 'top_k;temp' --chat-template-kwargs '{"a": false}' -l 5-inf -l 6+1""",
            {"threads": None, "seed": None, "top_k": 20, "samplers": ["top_k", "temperature"], "rope_freq_scale": 0.25}
            | {"chat_template_kwargs": {"a": False}, "logit_bias": {5: -100, 6: 1}, "tensor_split": [1, 1]},
            "--prio",
        ),
        (
            "LLAMA_ARG_MODEL=MODEL.gguf LLAMA_ARG_N_PARALLEL=2 LLAMA_ARG_CTX_SIZE=300 LLAMA_ARG_NO_WEBUI=1 "
            "LLAMA_ARG_TOP_K= LLAMA_ARG_JINJA=1 LLAMA_ARG_MMPROJ_AUTO=false serve -c 400",
            {"slots": 2, "n_ctx": 400, "ui": False, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
            "LLAMA_ARG_MMPROJ_AUTO LLAMA_ARG_JINJA",
        ),
    ],
)
def test_a_line_sets_what_it_asks_for_and_names_what_is_ignored(launch, line, expected, ignored):
    said, settings = launch(line)
    assert {name: settings.get(name) for name in expected} == expected, said
    assert f"ignored: {ignored}.\n" in said
    assert all(word in said for word in ("Model: tiny.gguf", "Context: ", "Slots: ", "Memory: ", "key: not required"))


@pytest.mark.parametrize(
    ("variables", "flags", "keys"),
    [
        ("""LLAMA_API_KEY='a, b,"c,d"'""", "", ["a", "b", "c,d"]),
        ("LLAMA_API_KEY=a LLAMA_ARG_API_KEY_FILE=keys", "", ["a", "ann", "bob"]),
        ("LLAMA_API_KEY=a ECHODRAFT_API_KEY=b", "", ["b"]),
        ("LLAMA_API_KEY=a LLAMA_ARG_API_KEY_FILE=keys", "--api-key c --api-key d,e", ["c", "d", "e"]),
    ],
)
def test_keys_come_from_flags_or_else_from_the_environment(launch, variables, flags, keys):
    assert launch(f"{variables} serve -m MODEL.gguf {flags}")[1]["api_keys"] == keys


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("LLAMA_API_KEY= serve", "LLAMA_API_KEY: it is empty"),
        ("LLAMA_API_KEY=' , ' serve", "LLAMA_API_KEY: it is empty"),
        ("LLAMA_API_KEY='a\nb' serve", "printable"),
        ("LLAMA_ARG_API_KEY_FILE= serve", "it is empty"),
        ("LLAMA_ARG_API_KEY_FILE=none serve", "it is empty"),
        ("LLAMA_ARG_API_KEY_FILE=missing serve", "missing"),
        ("LLAMA_ARG_API_KEY=a serve", "would protect nothing"),
        ("LLAMA_ARG_SSL_CERT_FILE=keys serve", "TLS needs both"),
        ("serve --ssl-key-file keys --ssl-cert-file keys", "for TLS"),
        ("LLAMA_ARG_MMPROJ_AUTO=1 serve", "LLAMA_ARG_MMPROJ_AUTO. It takes and gives only text"),
        ("serve --mmproj eyes.gguf", "--mmproj. It takes and gives only text"),
        ("serve --mirostat 3", "--mirostat"),
        ("serve --no-jinja", "--no-jinja. It always uses a Jinja template"),
        ("LLAMA_ARG_JINJA=0 serve", "LLAMA_ARG_JINJA. It always uses a Jinja template"),
        ("serve --spec-type non", "it must be none"),
        ("serve --chat-template llama3", "takes Jinja or chatml"),
        ("serve -ot exps=CUDA7", "has only CPU"),
        ("serve -l 99999+1", "logit_bias"),
        ("serve --lora keys", "LoRA adapter keys"),
        ("serve --override-kv a=b", "KEY=TYPE:VALUE"),
        ("serve -b", "-b needs a value"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(launch, line, cause):
    said, settings = launch(line.replace("serve", "serve -m MODEL.gguf"))
    assert not settings and cause in said


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (r"-r '\n' -r 'a\tb\\n' --stop '\xc3\xa9\q'", {"stop": ["\n", "a\tb\\n", "é\\q"]}),
        (r"--dry-sequence-breaker '\t' --dry-sequence-breaker '\"'", {"dry_sequence_breakers": ["\t", '"']}),
        (r"-r '\n' --no-escape", {"stop": ["\\n"]}),
        ("--spec-type none", {"draft": False, "head": False}),
        ("--spec-type none --spec-type ngram-mod", {"draft": True}),
        ("-t 0 -tb -4 -n 0 -mg -1", {"threads": None, "batch_threads": None, "max_tokens": 0}),
        ("--temp -1 --top-k -5 --top-p 1.5 --min-p -1", {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0}),
        ("--dry-base 0 --typical 2 -cram -7", {"dry_base": 1.75, "typical_p": 1, "cache_ram": -1}),
        ("--mirostat 2 --mirostat-ent 4 --mirostat-lr 0.2", {"mirostat": 2, "mirostat_tau": 4, "mirostat_eta": 0.2}),
        ("-fa off -c256", {"flash_attn": "off", "n_ctx": 256}),
        ("-fa --api-key -x1 --alias=--odd -r ---", {"api_keys": ["-x1"], "alias": ["--odd"], "stop": ["---"]}),
    ],
)
def test_values_mean_what_they_mean_to_llama_server(launch, flags, expected):
    said, settings = launch(f"serve -m MODEL.gguf {flags}")
    assert {name: settings.get(name) for name in expected} == expected, said


@pytest.mark.parametrize(
    "flags",
    [
        "--alias --api-key=secret",
        "-a --api_key=secret",
        "--tags --api-kye=secret",
        "-b --api-key=secret",
        "--control-vector-layer-range 1 --api-key=secret",
        "--api-key --secret",
        "-va --api-key=secret",
        "-api-key=secret",
    ],
)
def test_a_flag_is_never_taken_for_a_value(launch, flags):
    said, settings = launch(f"serve -m MODEL.gguf {flags}")
    assert not settings and "secret" not in said
    assert re.search("needs a value, and is followed by|no option '-va'|two dashes", said)


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("api-key = a,b ; ours", "serve", {"api_keys": ["a", "b"]}),
        ("\ufeffversion = 1\r\n[*]\r\n  c=300\r\n  LLAMA_API_KEY=a\r\n", "serve", {"api_keys": ["a"], "n_ctx": 300}),
        ("[*]\napi_key_file = keys", "serve", {"api_keys": ["ann", "bob"]}),
        ("temp = 0.1\n[*]\ntemp = 0.2\n[other]\ntemp = 0.3", "serve", {"temperature": 0.1}),
        ("no-webui = true\nignore-eos = 0\nmlock = on\nmmproj-auto = off", "serve", {"ui": False, "ignore_eos": False}),
        ("api-key = a\ntop-k = 1\ntop-p = 0.1", "LLAMA_ARG_TOP_K=2 serve --api-key b", {"top_k": 2, "api_keys": ["b"]}),
        ("hf-repo = some/other\nreverse-prompt = \\n", "serve", {"stop": ["\n"]}),
        ("api-key = a\nmmproj = eyes.gguf", "serve --no-llama-config", {"api_keys": []}),
    ],
)
def test_llama_cpps_config_file_comes_after_flags_and_variables(launch, text, line, expected):
    Path("llama.cpp/config.ini").write_bytes(text.encode())
    said, settings = launch(line.replace("serve", "serve -m MODEL.gguf"))
    assert {name: settings.get(name) for name in expected} == expected, said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("api-key =", "it is empty"),
        ("apikey = secret", "would protect nothing"),
        ("[server]\napi-key = secret", "would protect nothing"),
        ("# keys\napi-key secret", "config.ini, line 2"),
        ("ssl-cert-file = keys", "TLS needs both"),
        ("ssl-cert-file = keys\nssl-key-file = keys", "for TLS"),
        ("mmproj-auto = true", "It takes and gives only text"),
    ],
)
def test_a_config_file_that_cannot_be_followed_is_refused(launch, text, cause):
    Path("llama.cpp/config.ini").write_text(text)
    said, settings = launch("serve -m MODEL.gguf")
    assert not settings and cause in said and "secret" not in said


def test_a_request_beats_a_flag_and_a_flag_the_models_file(tmp_path):
    def advising(writer):
        writer.add_float32("general.sampling.temp", 0.5)
        writer.add_int32("general.sampling.top_k", 1)
        writer.add_float32("general.sampling.min_p", 7)

    with serving(
        "-m", write_gguf(tmp_path / "tiny.gguf", "attention", advising), "--temp", 3, "-n", 9, "-s", 4
    ) as server:
        client = httpx.Client(base_url=server.url, trust_env=False)
        shown = client.get("/props").json()["default_generation_settings"]["params"]

        def tokens(**options):
            return client.post("/completion", json={"prompt": "a", "return_tokens": True, **options}).json()["tokens"]

        assert [shown[name] for name in ("temperature", "top_k", "min_p", "n_predict")] == [3, 1, 0.05, 9]
        assert tokens(seed=1) == tokens(seed=2) != tokens(top_k=0) == tokens(top_k=0)
        assert tokens(top_k=0, seed=2**32 - 1) != tokens(top_k=0, seed=2**32 - 1)
        assert tokens(mirostat=0, mirostat_tau=5, xtc_threshold=0.1, samplers=["dry", "top_k"]) == tokens()


def test_what_llama_servers_dashboards_and_guards_expect(tmp_path):
    flags = ["--cors-origins", "localhost", "-v", "-a", "b,a", "--tags", "small"]
    with serving("-m", write_gguf(tmp_path / "tiny.gguf", "attention"), *flags) as server:
        client = httpx.Client(base_url=server.url, trust_env=False)
        replies = [client.post("/v1/chat/completions", json=HELLO | {"max_tokens": 3}).json() for _ in range(2)]
        assert replies[0]["model"] == "a" and "Hello." in replies[0]["__verbose"]["prompt"]
        assert client.get("/v1/models").json()["data"][0]["tags"] == ["small"]
        metrics = client.get("/metrics").text
        for name, field in {"prompt_tokens": "prompt_n", "prompt_tokens_cached": "cache_n"}.items():
            assert f"llamacpp:{name}_total {sum(reply['timings'][field] for reply in replies)}.0" in metrics
        assert client.get("/props", headers={"Origin": "http://localhost:3000"}).status_code == 403
        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
        assert [client.get(path, headers=link).status_code for path in ("/", "/props")] == [200, 403]


def test_tls_a_prefix_a_socket_and_the_log(tmp_path):
    key, certificate, log, unix = (tmp_path / name for name in ("key.pem", "cert.pem", "log", "a.sock"))
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = ["--ssl-key-file", key, "--ssl-cert-file", certificate, "--api-prefix", "/llm", "--log-file", log]
    with serving(
        "-m", write_gguf(tmp_path / "tiny.gguf", "attention"), *flags, "--host", f"127.0.0.1,{unix}"
    ) as server:
        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=server.url, verify=trust, trust_env=False) as client:
            assert server.url.startswith("https://") and server.url.endswith("/llm")
            assert client.post("/v1/chat/completions", json=HELLO | {"max_tokens": 2}).is_success
            assert client.post("/v1/chat/completions", json=HELLO | {"best_of": 2}).status_code == 400
            assert client.post("/v1/chat/completions", json=HELLO | {"My secret": 2}).status_code == 400
            assert client.get("/my-secret").status_code == 404
        with socket.socket(socket.AF_UNIX) as other:
            other.connect(str(unix))
    lines = [re.fullmatch(r"\d{4}-\d\d-\d\dT\S+ 127\.0\.0\.1 (.*)", line)[1] for line in log.read_text().splitlines()]
    assert lines[0].startswith("/llm/v1/chat/completions: length, ") and not unix.exists()
    assert lines[1:] == [
        "/llm/v1/chat/completions: refused with 400, unsupported_parameter, parameter best_of",
        "/llm/v1/chat/completions: refused with 400, unsupported_parameter",
        "no route: refused with 404, invalid_request_error",
    ]


def test_a_unix_socket_is_refused_where_python_has_none(monkeypatch, tmp_path):
    monkeypatch.delattr(socket, "AF_UNIX")  # as on Windows
    with pytest.raises(EchodraftError, match="no Unix sockets"), bound(ServerConfig(host=[str(tmp_path / "a.sock")])):
        pass


@pytest.mark.parametrize(
    ("settings", "content", "reasoning"),
    [
        ({"reasoning_format": "none"}, "<think>Hm.</think>Yes.", None),
        ({"reasoning_format": "deepseek-legacy"}, "<think>Hm.</think>Yes.", "Hm."),
        ({"skip_chat_parsing": True}, thought_in("hermes", "Hm.") + "Yes.", None),
    ],
)
def test_where_reasoning_goes(settings, content, reasoning):
    (actor := Actor()).answers = [thought_in("hermes", "Hm.") + "Yes."]
    with serving_in_process(acting("hermes", actor), **settings) as url:
        message = httpx.post(f"{url}/v1/chat/completions", json=HELLO, trust_env=False).json()["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)


def test_help_is_short_and_help_all_has_every_flag(command):
    short, whole = (command("serve", flag).stdout for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) < 60 and "--rope-scale" not in short
    assert all(name in whole for flag in OURS for name in flag.spellings)
