"""The corpus and history files: a checksummed JSON header, then arrays that can be used where they are mapped.

Format 1 is little-endian, and pads the header and each section to 64 bytes:

    8 bytes     89 45 44 43 0D 0A 1A 0A
    4, 4, 4     the version, the header's size, the header's CRC-32
    header      tokenizer (size, fingerprint; or null), token_limit, tables (order, narrow, homes),
                sections (name, bytes, crc)
    sections    in that order:
      N/slots         A hash table of the contexts of N tokens, with linear probing and no wrap-around. A slot is 32-bit
                      words: the key (tokens of 16 bits if narrow, else 32), where its followers begin, and a summary.
                      The next slot says where they end.
      N/followers     Words of token and count, 16 + 16 bits if narrow, else 21 + 11; sorted by token within a context.
      N/large_counts  The indexes of followers whose count bits are all ones, then their counts, up to 2**31 - 1.
      texts, extents  The outputs' tokens; and for each output, its length and how many of its tokens are prompt.
      pieces          zlib-compressed JSON of each used token's bytes, so that `cache info` needs no model.

A summary has the commonest follower in bits 0-20, its share in 32nds in bits 21-26, and the bit length of the total in
bits 27-31; 0 marks a free slot. The hash is `hash_step` in csrc/drafter/tokens.h, and `homes` is its range. The
fingerprint is the first half of the SHA-256 of the vocabulary.
"""

import json
import mmap
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

from echodraft.drafting.ngram_files.cache import Cache, StoredOutput, VocabularyId
from echodraft.drafting.ngram_files.count_table import CountArrays
from echodraft.drafting.ngram_files.counts import Tokens

MAGIC = b"\x89EDC\r\n\x1a\n"
VERSION = 1
_PREFIX = struct.Struct("<8sIII")  # magic, version, the header's size, the header's CRC-32
_ALIGNMENT = 64
_TABLE_ARRAYS = ("slots", "followers", "large_counts")
_MAX_PIECES_BYTES = 1 << 27


class Unreadable(Exception):
    """Says what is wrong with a file, in words that follow its name."""


def write(cache: Cache, file: BinaryIO) -> None:
    sections = {}
    for table in cache.tables:
        for name in _TABLE_ARRAYS:
            sections[f"{table.order}/{name}"] = getattr(table, name).data
    sections["texts"] = np.concatenate([np.empty(0, np.int32), *(text.tokens for text in cache.texts)]).data
    sections["extents"] = np.array([(len(text.tokens), text.lead) for text in cache.texts], np.int32).ravel().data
    sections["pieces"] = memoryview(cache.packed_pieces)
    header = {
        "tokenizer": cache.identity._asdict() if cache.identity else None,
        "token_limit": cache.token_limit,
        "tables": [{"order": table.order, "narrow": table.narrow, "homes": table.homes} for table in cache.tables],
        "sections": [{"name": name, "bytes": data.nbytes, "crc": zlib.crc32(data)} for name, data in sections.items()],
    }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-(_PREFIX.size + len(encoded)) % _ALIGNMENT)
    file.write(_PREFIX.pack(MAGIC, VERSION, len(encoded), zlib.crc32(encoded)) + encoded)
    for data in sections.values():
        file.write(data)
        file.write(bytes(-data.nbytes % _ALIGNMENT))


def read(data: bytes | mmap.mmap, *, thorough: bool) -> Cache:
    """Open a file's bytes. Unless `thorough`, a file of tables alone is not read, so that opening takes no time."""
    if len(data) < _PREFIX.size:
        raise Unreadable("is cut off")
    _, version, header_size, header_crc = _PREFIX.unpack_from(data)
    if version > VERSION:
        raise Unreadable(f"is from a newer version of echodraft (format {version}; this one reads up to {VERSION})")
    encoded = data[_PREFIX.size : _PREFIX.size + header_size]
    if len(encoded) < header_size:
        raise Unreadable("is cut off")
    if version < 1 or zlib.crc32(encoded) != header_crc:
        raise Unreadable("is damaged: its header fails its checksum")
    try:
        header = json.loads(encoded)
        # Texts are counted into the tables on opening, and that reads all of both.
        thorough |= any(section["name"] == "extents" and section["bytes"] for section in header["sections"])
        body = memoryview(data)[_PREFIX.size + header_size :]
        return _assemble(header, _sections(body, header, thorough), thorough)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, zlib.error):
        raise Unreadable("is damaged: its parts do not fit together") from None


def _sections(body: memoryview, header: dict[str, Any], thorough: bool) -> dict[str, memoryview]:
    sections = {}
    at = 0
    for section in header["sections"]:
        name, size = section["name"], section["bytes"]
        padding = -size % _ALIGNMENT
        end = at + size + padding
        if size < 0 or end > len(body):
            raise Unreadable("is cut off")
        sections[name] = body[at : at + size]
        if thorough and (zlib.crc32(sections[name]) != section["crc"] or any(body[at + size : end])):
            raise Unreadable(f"is damaged: its section {name!r} fails its checksum")
        at = end
    if at != len(body):
        raise Unreadable("is damaged: it goes on past its last section")
    return sections


def _assemble(header: dict[str, Any], sections: dict[str, memoryview], thorough: bool) -> Cache:
    tokenizer = header["tokenizer"]
    identity = VocabularyId(int(tokenizer["size"]), tokenizer["fingerprint"]) if tokenizer else None
    limit = int(header["token_limit"])
    tables = []
    for shape in header["tables"]:
        arrays = (np.frombuffer(sections[f"{shape['order']}/{name}"], np.uint32) for name in _TABLE_ARRAYS)
        tables.append(CountArrays(shape["order"], shape["narrow"], shape["homes"], *arrays))
        tables[-1].native(limit)  # checks the sizes
    texts = _texts(np.frombuffer(sections["texts"], np.int32), np.frombuffer(sections["extents"], np.int32), limit)
    cache = Cache(identity, tables, texts, bytes(sections["pieces"]), limit)
    if thorough:
        if len(zlib.decompressobj().decompress(cache.packed_pieces, _MAX_PIECES_BYTES)) == _MAX_PIECES_BYTES:
            raise ValueError
        cache.pieces()
        if not all(table.is_consistent() for table in tables):
            raise ValueError
    return cache


def _texts(tokens: Tokens, extents: Tokens, token_limit: int) -> list[StoredOutput]:
    sizes, leads = extents.reshape(-1, 2).T
    ids_fit = ((tokens >= 0) & (tokens < token_limit)).all()
    leads_fit = ((leads >= 0) & (leads <= sizes)).all()
    if sizes.sum(dtype=np.int64) != len(tokens) or not ids_fit or not leads_fit:
        raise ValueError
    ends = np.cumsum(sizes).tolist()
    extents_listed = zip(ends, sizes.tolist(), leads.tolist(), strict=True)
    return [StoredOutput(tokens[end - size : end], lead) for end, size, lead in extents_listed]
