"""The sweep of every text architecture in llama.cpp."""

import pytest
from architectures import sweep
from architectures.files import text_architectures

NAMES = text_architectures()


@pytest.fixture(scope="module")
def results():
    return sweep.run_in_new_process(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_an_architecture_is_built_and_shows_no_fault(results, name):
    assert results[name].unbuilt == ""
    assert results[name].faults == []
