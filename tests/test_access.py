"""Where the server's keys come from."""

import os

import pytest

from echodraft import EchodraftError
from echodraft.server.access import accepted_keys, refuse_tls_settings


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys").write_text("# staff\nann\n\nbob\n")
    (tmp_path / "none").write_text("# staff\n")
    return os.environ


@pytest.mark.parametrize(
    ("flags", "variables", "keys"),
    [
        ([], {}, []),
        ([], {"LLAMA_API_KEY": 'a, b,"c,d"'}, ["a", "b", "c,d"]),
        ([], {"LLAMA_API_KEY": "a", "LLAMA_ARG_API_KEY_FILE": "keys"}, ["a", "ann", "bob"]),
        ([], {"LLAMA_ARG_API_KEY_FILE": "keys"}, ["ann", "bob"]),
        ([], {"LLAMA_API_KEY": "a", "ECHODRAFT_API_KEY": "b"}, ["b"]),
        (["c", "d,e"], {"LLAMA_API_KEY": "a", "ECHODRAFT_API_KEY": "b"}, ["c", "d", "e"]),
    ],
)
def test_keys_come_from_flags_or_else_from_the_environment(environment, flags, variables, keys):
    environment.update(variables)
    assert accepted_keys(flags, None) == keys


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("LLAMA_API_KEY", "", "LLAMA_API_KEY is empty"),
        ("LLAMA_API_KEY", " , ", "LLAMA_API_KEY is empty"),
        ("LLAMA_API_KEY", "a\nb", "printable"),
        ("LLAMA_ARG_API_KEY_FILE", "", "is empty"),
        ("LLAMA_ARG_API_KEY_FILE", "none", "none is empty"),
        ("LLAMA_ARG_API_KEY_FILE", "missing", "missing"),
        ("LLAMA_ARG_SSL_CERT_FILE", "cert.pem", "TLS"),
    ],
)
def test_a_setting_that_would_protect_nothing_is_an_error(environment, name, value, cause):
    environment[name] = value
    with pytest.raises(EchodraftError, match=cause):
        accepted_keys([], None)
        refuse_tls_settings()
