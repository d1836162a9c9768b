"""Install echodraft into this Python, showing the progress of llama.cpp's build and leaving out its unused parts."""

import os
import re
import shlex
import subprocess
import sys
from collections import deque
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PIP = (sys.executable, "-m", "pip", "install")
LEAN = ("-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={ROOT / 'scripts/lean_llama.cmake'}")


def install(title: str, *arguments: str, **variables: str) -> None:
    print(f"{title}...", flush=True)
    last_lines, shown = deque[str](maxlen=60), 0
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen([*PIP, "--verbose", *arguments], env=os.environ | variables, **options) as pip:
        for line in pip.stdout:
            last_lines.append(line)
            if (step := re.match(r"\s*\[(\d+)/(\d+)\] ", line)) and 10 * int(step[1]) // int(step[2]) > shown:
                shown = 10 * int(step[1]) // int(step[2])
                print(f"  compiled {step[1]} of {step[2]} files", flush=True)
    if pip.returncode:
        sys.exit(f"{''.join(last_lines)}\nThe install failed. It needs the network and a C++20 compiler.")


if __name__ == "__main__":
    (pinned,) = re.findall(r'"(llama-cpp-python==[\d.]+)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    flags = f"{shlex.join(LEAN)} {os.environ.get('CMAKE_ARGS', '')}"
    # pip's cache would hand this lean build to other projects.
    install("Installing llama.cpp, which takes minutes the first time", "--no-cache-dir", pinned, CMAKE_ARGS=flags)
    install("Installing echodraft", "--editable", str(ROOT))
