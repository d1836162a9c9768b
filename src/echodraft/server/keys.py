"""Checking API keys."""

import hashlib
import hmac
from collections.abc import Sequence

from echodraft.protocols.api_error import ApiError


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self.accepted = list(dict.fromkeys(keys))
        self._digests = [_digest(key) for key in self.accepted]

    def find(self, authorization: str, api_key: str) -> int:
        """Return the number of the key in the Authorization or the x-api-key header, or 0 if the server needs none.

        The time depends on neither the keys nor which one matches.
        """
        if not self.accepted:
            return 0
        scheme, _, token = authorization.partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        matches = []
        for offered in (bearer, api_key):
            digest = _digest(offered.strip())
            for number, known in enumerate(self._digests):
                if hmac.compare_digest(digest, known):
                    matches.append(number)  # and go on, since an early exit would show which key it was
        if not matches:
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return matches[0]


def _digest(key: str) -> bytes:
    """Digests all have one length, so comparing them does not show a key's."""
    return hashlib.sha256(key.encode()).digest()
