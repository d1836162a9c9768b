"""Our names for what other servers' clients ask for, so that a refusal can give the way out."""

from collections.abc import Collection
from difflib import get_close_matches

_LIMIT = ("max_tokens", "max_output_tokens")
_SCHEMA = ("response_format", "json_schema", "output_config.format", "text.format")
_THINKING = ("thinking.type", "enable_thinking")
# Each has several answers, of which the first that the route has is given.
_OURS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_LIMIT, "max_completion_tokens", "max_new_tokens", "max_length", "num_predict"), _LIMIT),
    **dict.fromkeys(("guided_json", "structured_outputs", "format", "schema", "response_format"), _SCHEMA),
    **dict.fromkeys(("guided_grammar", "guided_choice", "guided_regex", "grammar_string", "regex"), ("grammar",)),
    **dict.fromkeys(("think", "thinking", "include_thoughts"), _THINKING),
    **dict.fromkeys(
        ("reasoning", "reasoning_effort"), ("reasoning_effort", "reasoning.effort", "output_config.effort")
    ),
    **dict.fromkeys(("thinking_budget", "reasoning_budget"), ("reasoning_budget_tokens",)),
    **dict.fromkeys(("stop", "stop_sequences", "stopping_strings", "stop_token_ids"), ("stop", "stop_sequences")),
    **dict.fromkeys(("template_kwargs", "preserve_thinking", "clear_thinking", "documents"), ("chat_template_kwargs",)),
    **dict.fromkeys(("rep_pen", "repetition_penalty_range", "rep_pen_range"), ("repeat_penalty and repeat_last_n",)),
    **dict.fromkeys(("bad_words", "banned_tokens", "custom_token_bans"), ("logit_bias",)),
    "typical": ("typical_p",),
    "mirostat_mode": ("mirostat",),
    "ban_eos_token": ("ignore_eos",),
    "random_seed": ("seed",),
    "do_sample": ("temperature",),
    "num_return_sequences": ("n",),
}


def our_spelling(name: str, fields: Collection[str]) -> str | None:
    """`fields` are those of the route. A name that is not listed may be a slip for one of them."""
    for spelling in _OURS.get(name, ()):
        if spelling.partition(".")[0].partition(" ")[0] in fields:
            return spelling
    return next(iter(get_close_matches(name, fields, n=1, cutoff=0.85)), None)
