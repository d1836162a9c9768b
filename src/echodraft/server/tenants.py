"""The history that is private to each API key."""

import hashlib
from collections.abc import Sequence

from echodraft.config.engine import EngineConfig
from echodraft.drafting.lookup import Lookup
from echodraft.engine.runtime import Tenant
from echodraft.models.tokenizer import Tokenizer


def open_tenants(keys: Sequence[str], tokenizer: Tokenizer, config: EngineConfig) -> list[Tenant]:
    """Return one for each key, in their order. With no key, one serves everybody."""
    tenants = []
    tags = [_tag(key) for key in keys] if keys else [None]
    for tag in tags:
        file = config.dynamic
        if file and len(keys) > 1:
            file = file.with_name(f"{file.stem}.{tag}{file.suffix}")
        lookup = Lookup(config.static, file, rule=config.rule, tokenizer=tokenizer, general=config.general_corpus)
        tenants.append(Tenant(tag, lookup))
    return tenants


def _tag(key: str) -> str:
    """A slow hash, so that a listing of a folder is little help in guessing the key."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"echodraft", 100_000).hex()[:16]
