"""What the tests of `echodraft batch` share."""

import csv
import io
import json
from pathlib import Path

from tiny_models import write_gguf

TABLE = ("batch", "-i", "in.csv", "-o", "out.csv", "-p")


def cells(name="out.csv", separator=","):
    return list(csv.reader(io.StringIO(Path(name).read_bytes().decode("utf-8-sig"), newline=""), delimiter=separator))


def rows(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def tiny_flags(folder):
    return ("-m", write_gguf(folder / "tiny.gguf", "attention"), "-t", 1, "--no-general-corpus", "-n", 12)
