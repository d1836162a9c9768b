import os

import pytest
from filelock import FileLock
from helpers import RERANK_MODEL, SMALL_MODEL

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if os.environ.get("OMP_NUM_THREADS") == "1":  # workers share the cores, so hold our own default to one thread too
    os.environ.setdefault("PYTHON_CPU_COUNT", "1")


@pytest.fixture(scope="session", autouse=True)
def lasting_general_corpus():
    """Keep each tokenizer's index after its last engine has closed, since building it takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("echodraft.drafting.general._BUILT", {})
        yield


@pytest.fixture(scope="session", autouse=True)
def no_trial_loads():
    """Trying each tiny model in a second process would take most of the tests' time. Real commands still do it."""
    from echodraft.backends.llama import trial

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial, "run_apart", lambda job: trial.TrialResult())
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from echodraft.models.finding import find_gguf

    # The first worker converts the model. A second conversion would replace the file under running tests.
    with FileLock(tmp_path_factory.getbasetemp().parent / "model.lock"):
        return find_gguf(SMALL_MODEL)


@pytest.fixture(scope="session")
def retrieval_models(tmp_path_factory):
    """The files of an embedding model and of a reranker."""
    from echodraft.config.retrieval import EMBEDDING_MODEL
    from echodraft.models.finding import find_gguf

    with FileLock(tmp_path_factory.getbasetemp().parent / "model.lock"):
        return find_gguf(EMBEDDING_MODEL), find_gguf(RERANK_MODEL)


@pytest.fixture(scope="session")
def tokenizer(model):
    from echodraft.backends.tokenizers import open_tokenizer

    return open_tokenizer(model)


@pytest.fixture(scope="session")
def engine(model):
    import echodraft

    with echodraft.load(model, n_ctx=1024) as loaded:
        yield loaded


@pytest.fixture
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ECHODRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def logged(caplog):
    """A function that returns what was logged since it was last called."""
    from echodraft.util.progress import warn_once

    def take():
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    warn_once.cache_clear()
    caplog.set_level("INFO", "echodraft")
    return take


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command in this process, in a folder of its own. Bad input becomes a status of 1 and a message."""
    from typer.testing import CliRunner

    from echodraft import EchodraftError
    from echodraft.cli.main import app

    def invoke(*arguments, **options):
        done = CliRunner().invoke(app, list(map(str, arguments)), **options)
        if not isinstance(done.exception, EchodraftError | SystemExit | None):
            raise done.exception
        done.said = done.stderr + (str(done.exception) if isinstance(done.exception, EchodraftError) else "")
        return done

    monkeypatch.chdir(tmp_path)
    return invoke


@pytest.fixture
def actor(monkeypatch):
    """Commands get a model that writes this actor's answers in turn."""
    from families import Actor
    from scripted import ScriptedBackend, runtime_on

    actor = Actor()
    template = (
        "{% for m in messages %}{{ '\x01' if m.role == 'assistant' }}{{ m.content }} {% endfor %}"
        "{{ '\x01' if add_generation_prompt }}"
    )
    backend = ScriptedBackend(actor, n_ctx=16384, max_rows=16384)
    monkeypatch.setattr(
        "echodraft.engine.loading.load_runtime", lambda config, saves: runtime_on(backend, chat_template=template)
    )
    monkeypatch.setattr("echodraft.engine.runtime.save_costs", lambda *_: None)
    monkeypatch.setattr("echodraft.tools.batch.runner.run_identity", lambda *_: "scripted")
    return actor
