"""llama.cpp's grammars, in llguidance's Lark dialect."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from echodraft.errors import EchodraftError, check_text

MAX_CHARACTERS = 32_768
MAX_PARTS = 4_096  # compiling a run of optional ones takes quadratic time
_PIECE = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[.)?*{]|[\w-]+')
_ESCAPE = re.compile(r"\\(x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)")
# The converter's dot takes no newline, it drops the brackets around one repeated item, and it keeps a name for itself.
_SIGNS = {".": r"([^\n]|[\n])", ")": ' "")', "start": "start--"}
# llguidance works out all the text that a grammar forces, and that may have no end.
_HEADER = '%llguidance {"no_forcing": true}'


def lark_spellings(gbnf: str) -> tuple[str, str]:
    """Return the grammar as one regular expression, and as rules for when it is recursive.

    The first is exact. Under the second, a part that is not recursive takes all the text that it can.
    """
    if len(gbnf) > MAX_CHARACTERS:
        raise EchodraftError(f"The grammar has more than {MAX_CHARACTERS:,} characters.", param="grammar")
    check_text("grammar", gbnf)
    if len(_PIECE.findall(gbnf)) > MAX_PARTS:
        raise EchodraftError(f"The grammar has more than {MAX_PARTS:,} parts.", param="grammar")
    try:
        rules = gbnf_to_lark(_PIECE.sub(_respelled, gbnf)).partition("\n")[2]
    except Exception as error:  # it raises no narrower kind
        raise EchodraftError(f"The grammar is not valid GBNF: {error!s:.300}.", param="grammar") from None
    return _HEADER + rules.replace("\nstart:", "\nstart: ROOT\nROOT:", 1), _HEADER + rules


def _respelled(piece: re.Match[str]) -> str:
    def unescaped(escape: re.Match[str]) -> str:
        """The converter drops the leading zeros of a character's code."""
        if len(code := escape[1]) == 1:
            return code if code in "[]" and piece[0][0] == '"' else escape[0]
        point = int(code[1:], 16)
        return chr(point).encode().decode() if point > 0x7F else f"\\x{point:02x}"  # a surrogate cannot be encoded

    return "" if piece[0].startswith("#") else _SIGNS.get(piece[0]) or _ESCAPE.sub(unescaped, piece[0])
