import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
COMMAND = (sys.executable, "-m", "echodraft")

CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        total += item.price * item.count
    return round(total * (1 + tax_rate), 2)
"""
COPY_PROMPT = f"{CODE}\n{CODE}\n{CODE[:22]}"
EDIT_CHAT = [{"role": "user", "content": f"Repeat this code exactly:\n```python\n{CODE}```"}]


def run(*arguments, stdin=b"", **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=600, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def report(*arguments, **options):
    done = run(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode in (1, 2), done.stderr
    assert "rror: " in done.stderr
    return done.stderr


def heed_interrupts():
    """For Popen's `preexec_fn`. The children of a background job would otherwise ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(*arguments):
    """Yield the process of a real server on loopback, with its address as `url`."""
    command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving at (\S+)/v1", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            process.url = found[1]
            yield process
        finally:
            process.terminate()
            assert "Traceback" not in process.stderr.read()
