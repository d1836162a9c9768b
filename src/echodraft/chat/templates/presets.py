"""What a chat template is told, unless the request says otherwise."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from echodraft.config.request import thinking_variables


def preset_variables(template: str) -> dict[str, Any]:
    variables = {
        "date_string": date.today().strftime("%d %b %Y"),  # or Llama 3's would claim that it is July 2024
        "preserve_reasoning": True,  # as in llama-server; dropping it would also cost the prompt cache
    }
    if _expects_to_be_told(template):
        variables |= thinking_variables(True)
    return variables


def with_reasoning_switches(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Say `preserve_reasoning` in each of the ways that templates ask, unless that way is given too."""
    keeps = variables.get("preserve_reasoning")
    if not isinstance(keeps, bool):
        return dict(variables)
    dropping = dict.fromkeys(("clear_thinking", "truncate_history_thinking", "drop_thinking"), not keeps)
    return {"preserve_thinking": keeps, **dropping, **variables}


def _expects_to_be_told(template: str) -> bool:
    """Templates written for llama-server, as for QwQ, have no default, and close the thinking unless it is on."""
    return "not enable_thinking" in template and not re.search(r"enable_thinking( is |\s*\|)", template)
