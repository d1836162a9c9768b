"""Run the examples in the README and the manual, with the small model in place of the default."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CODE, EDIT_CHAT, ROOT, SMALL_MODEL, serving

from echodraft.config.engine import MODEL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    found = {page.name: re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}
    return [pytest.param("\n".join(blocks), id=name) for name, blocks in found.items() if blocks]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples(code, model):
    code = code.replace(MODEL, SMALL_MODEL).replace("model.gguf", str(model))
    if "base_url" in code:
        with serving("-m", model, "-c", 512, "--api-key", "secret") as process:
            exec(code.replace("http://127.0.0.1:8080", process.url), {})
    else:
        exec(code, {})


@pytest.mark.parametrize("script", examples("sh"))
def test_shell_examples(script, model, tmp_path):
    (tmp_path / "project").mkdir()
    for name in ("notes.py", "project/a.py"):
        (tmp_path / name).write_text(CODE)
    for name in ("prompts.jsonl", "traces.jsonl"):
        (tmp_path / name).write_text(json.dumps({"messages": EDIT_CHAT, "output": CODE}))
    script = re.sub(
        r"echodraft (demo|generate|cache build|cache generate|replay|bench|verify|audit)",
        rf"\g<0> -m '{model}'",
        script,
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
