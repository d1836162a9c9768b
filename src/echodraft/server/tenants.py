"""API keys, and the history that is private to each."""

import hashlib
import hmac
from collections.abc import Sequence

from echodraft.config.engine import EngineConfig
from echodraft.drafting.lookup import Lookup
from echodraft.engine.runtime import Tenant
from echodraft.models.tokenizer import Tokenizer
from echodraft.protocols.api_error import ApiError


class Tenants:
    def __init__(self, keys: Sequence[str], tokenizer: Tokenizer, config: EngineConfig) -> None:
        keys = list(dict.fromkeys(keys))
        self.keyed = bool(keys)
        self._digests = [_digest(key) for key in keys]
        self.all: list[Tenant] = []  # in the order of the keys; with no key, one that serves everybody
        tags = [_tag(key) for key in keys] if keys else [None]
        for tag in tags:
            file = config.dynamic
            if file and len(keys) > 1:
                file = file.with_name(f"{file.stem}.{tag}{file.suffix}")
            lookup = Lookup(config.static, file, rule=config.rule, tokenizer=tokenizer, general=config.general_corpus)
            self.all.append(Tenant(tag, lookup))

    def find(self, authorization: str, api_key: str) -> Tenant:
        """Check the Authorization and x-api-key headers, in time that depends on neither the keys nor which matches."""
        if not self.keyed:
            return self.all[0]
        scheme, _, token = authorization.partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        matches = []
        for offered in (bearer, api_key):
            digest = _digest(offered.strip())
            for known, tenant in zip(self._digests, self.all, strict=True):
                if hmac.compare_digest(digest, known):
                    matches.append(tenant)  # and go on, since an early exit would show which key it was
        if not matches:
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return matches[0]


def _digest(key: str) -> bytes:
    """Digests all have one length, so comparing them does not show a key's."""
    return hashlib.sha256(key.encode()).digest()


def _tag(key: str) -> str:
    """A slow hash, so that a listing of a folder is little help in guessing the key."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"echodraft", 100_000).hex()[:16]
