"""Reading a request's setting from a cell of a spreadsheet."""

import json
import re
from typing import Any

_WITH_DECIMAL_COMMA = re.compile(r"(-?\d+),(\d{1,2}|\d{4,})")


def setting_value(column: str, cell: str) -> Any:
    """Read a setting as JSON, or else as text. A limit of 1,200 or 1.000 is ambiguous, so it stays text."""
    if column == "stop" and not cell.startswith('["'):
        return cell
    text = cell.strip()
    if column.endswith("tokens") and re.fullmatch(r"\d{1,3}\.\d{3}", text):
        return text
    as_json = text
    if text.isalpha():  # such as TRUE
        as_json = text.lower()
    elif _WITH_DECIMAL_COMMA.fullmatch(text):
        as_json = text.replace(",", ".")
    try:
        return json.loads(as_json)
    except (ValueError, RecursionError):
        return text
