"""Mutate cache files of both formats and use them. Usage: fuzz_files.py SECONDS SEED

Checksums are mended half the time, so that the damage reaches the code behind them.
"""

import json
import random
import struct
import sys
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

from echodraft import Drafter, EchodraftError
from echodraft.drafting.ngram_files.storage import export_cache, merge_caches, open_cache
from echodraft.drafting.ngram_files.summary import summarise

FIXTURE = Path(__file__).parent.parent / "fixtures/format-1.edc"
ODD_VALUES = (0, 1, -1, 3, 9, 64, 2**21, 2**31, 2**64, 1.5, None, "x", [], True)


def mend_checksums(data, dice):
    size = struct.unpack_from("<I", FIXTURE.read_bytes(), 12)[0]
    header, body, at = json.loads(FIXTURE.read_bytes()[20 : 20 + size]), data[20 + size :], 0
    for section in header["sections"]:
        section["crc"] = zlib.crc32(body[at : at + section["bytes"]])
        at += section["bytes"] + -section["bytes"] % 64
    if dice.random() < 0.4:
        part = dice.choice([header, header["tokenizer"], *header["tables"], *header["sections"]])
        part[dice.choice(list(part))] = dice.choice(ODD_VALUES)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-(20 + len(encoded)) % 64)
    return FIXTURE.read_bytes()[:12] + struct.pack("<II", len(encoded), zlib.crc32(encoded)) + encoded + body


def use(path, dice):
    role = dice.choice(["static", "dynamic"])
    request = Drafter([1] * 9, rule=dice.choice(["mixer", "classic"]), **{role: path}).start([])
    for token in b"the cat sat on the mat; Q: a":
        assert all(guess >= 0 for guess in request.draft(8))
        request.extend([token])


def main(seconds, seed):
    dice, deadline, runs = random.Random(seed), time.monotonic() + seconds, 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cache")
        export_cache(open_cache(FIXTURE), path)
        originals = [FIXTURE.read_bytes(), path.read_bytes()]
        while time.monotonic() < deadline:
            data = bytearray(original := dice.choice(originals))
            for _ in range(dice.choice([0, 1, 1, 4, 30])):
                data[dice.randrange(len(data))] = dice.choice([0, 1, 0x7F, 0x80, 0xFF, dice.randrange(256)])
            if original is originals[0] and dice.random() < 0.5:
                data = mend_checksums(data, dice)
            path.unlink()
            path.write_bytes(data if dice.random() < 0.9 else data[: dice.randrange(len(data))])
            for action in (lambda: use(path, dice), lambda: summarise(path, None, 3), lambda: merge_caches([path])):
                with suppress(EchodraftError):
                    action()
            runs += 1
    print(runs, "files")


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
