"""API keys, and the history that is private to each."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import NamedTuple

from echodraft.config.engine import EngineConfig
from echodraft.drafting.lookup import Lookup
from echodraft.models.tokenizer import Tokenizer
from echodraft.protocols.api_error import ApiError


class Tenant(NamedTuple):
    tag: str | None  # stands for its key in the prompt cache and in file names
    lookup: Lookup


class Tenants:
    def __init__(self, keys: Sequence[str], tokenizer: Tokenizer, config: EngineConfig) -> None:
        dynamic = config.dynamic
        keys = list(dict.fromkeys(keys))
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]
        self.keyed = bool(keys)
        self.all = []
        for tag in map(_tag, keys) if keys else [None]:
            file = dynamic.with_name(f"{dynamic.stem}.{tag}{dynamic.suffix}") if dynamic and len(keys) > 1 else dynamic
            lookup = Lookup(config.static, file, rule=config.rule, tokenizer=tokenizer, general=config.general_corpus)
            self.all.append(Tenant(tag, lookup))

    def find(self, authorization: str, api_key: str) -> Tenant:
        """Check the Authorization and x-api-key headers, in time that depends on neither the keys nor which matches."""
        if not self.keyed:
            return self.all[0]
        scheme, _, token = authorization.partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        offered = [hashlib.sha256(key.strip().encode()).digest() for key in (bearer, api_key)]
        matches = [hmac.compare_digest(digest, known) for digest in offered for known in self._digests]
        if not any(matches):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return self.all[matches.index(True) % len(self.all)]


def _tag(key: str) -> str:
    """A slow hash, so that a listing of a folder is little help in guessing the key."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"echodraft", 100_000).hex()[:16]
