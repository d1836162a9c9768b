"""Run the examples in the README and the manual, with the small model in place of the default."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CODE, ROOT, SMALL_MODEL, serving

from echodraft.config.engine import MODEL
from scripts import settings_page

ADDRESS = "http://127.0.0.1:8080"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def examples(language, but=None):
    found = {page.name: blocks_of(page, language) for page in PAGES if page.name != but}
    return [pytest.param(code, id=name) for name, code in found.items() if code]


@pytest.fixture(scope="module")
def server(model):
    with serving("-m", model, "-c", 512, "--api-key", "secret", "--temp", 0) as process:
        yield process


@pytest.mark.parametrize("code", examples("python", but="retrieval.md"))
def test_python_examples(code, model, server):
    exec(code.replace(MODEL, SMALL_MODEL).replace("model.gguf", str(model)).replace(ADDRESS, server.url), {})


def test_the_example_of_retrieval_answers_from_a_folder(model, retrieval_models, tmp_path, monkeypatch):
    fact = "On Thursdays the library closes at 9 pm."
    (tmp_path / "notes/town").mkdir(parents=True)
    (tmp_path / "notes/town/hours.md").write_text(f"# Hours\n\nThe pool opens at 6 am.\n\n{fact}\n")
    (tmp_path / "notes/licence.md").write_text((ROOT / "LICENSE").read_text())
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks_of(ROOT / "docs/retrieval.md", "python").replace(MODEL, SMALL_MODEL), names)
    assert names["sources"][0].strip() == fact
    assert "9 pm" in names["answer"]


@pytest.mark.parametrize("script", examples("sh"))
def test_shell_examples(script, model, server, tmp_path):
    (tmp_path / "project").mkdir()
    for name in ("notes.py", "project/a.py"):
        (tmp_path / name).write_text(CODE)
    script = re.sub(
        r"echodraft (generate|chat|edit|batch|cache build|cache generate|replay|bench|verify|audit)",
        rf"\g<0> -m '{model}'",
        script.replace(ADDRESS, server.url),
    )
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=os.environ | variables, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_the_page_of_settings_is_current():
    assert settings_page.PAGE.read_text("utf-8") == settings_page.page(), "Run scripts/settings_page.py."


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
