import os

import pytest
from filelock import FileLock
from helpers import SMALL_MODEL

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def lasting_general_corpus():
    """Keep each tokenizer's index after its last engine has closed, since building it takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("echodraft.drafting.general._BUILT", {})
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from echodraft.models.finding import find_gguf

    # The first worker converts the model. A second conversion would replace the file under running tests.
    with FileLock(tmp_path_factory.getbasetemp().parent / "model.lock"):
        return find_gguf(SMALL_MODEL)


@pytest.fixture(scope="session")
def tokenizer(model):
    from echodraft.models.tokenizers import open_tokenizer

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
    from echodraft.progress import warn_once

    def take():
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    warn_once.cache_clear()
    caplog.set_level("INFO", "echodraft")
    return take
