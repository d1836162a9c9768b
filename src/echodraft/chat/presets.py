"""What a chat template is told, unless the request says otherwise."""

import re
from datetime import date
from typing import Any

from echodraft.config.request import thinking_variables


def preset_variables(template: str) -> dict[str, Any]:
    variables = {"date_string": date.today().strftime("%d %b %Y")}  # or Llama 3's would claim that it is July 2024
    return variables | (thinking_variables(True) if _expects_to_be_told(template) else {})


def _expects_to_be_told(template: str) -> bool:
    """Templates written for llama-server, as for QwQ, have no default, and close the thinking unless it is on."""
    return "not enable_thinking" in template and not re.search(r"enable_thinking( is |\s*\|)", template)
