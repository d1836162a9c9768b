"""Finding the repairs that a template needs, by trying it on made-up conversations.

A request's own messages have no say in the choice. If they had, a conversation's first call or first late system
message could change how all its earlier turns are put.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from echodraft.chat.formats import hermes
from echodraft.chat.formats.definition import CallSyntax, Format
from echodraft.chat.templates.outlines import Outline, is_garbled, through_last_label
from echodraft.chat.templates.repairs import Conversation, Json, Repairs

Render = Callable[[Conversation, Repairs], str]

_KEY = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _KEY}}
_SYSTEM, _USER, _ANSWER = ({"role": role, "content": "text"} for role in ("system", "user", "assistant"))
_THOUGHT = "A made-up thought"


def _call(*ids: str, **more: str) -> list[Json]:
    """Return a turn that makes calls, and their results."""
    calls = [{"id": f"call_{each}", "type": "function", "function": {"name": "look", "arguments": {}}} for each in ids]
    results = [{"role": "tool", "tool_call_id": f"call_{each}", "content": "text"} for each in ids]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **more}, *results]


class _Trial(NamedTuple):
    """Conversations that share a feature, and the values to try for each repair that bears on it, the mildest first."""

    conversations: list[list[Json]]
    choices: dict[str, Sequence[Any]]
    must_extend: bool = True  # whether a stronger repair is worth it to keep the earlier prompt, and the order of turns


class _Faults(NamedTuple):
    """What is wrong with the prompts of a trial's turns, the gravest first."""

    refused: int
    missing: int
    rewritten: int  # or out of order
    thoughts_lost: int


def _trials(spelling: CallSyntax) -> list[_Trial]:
    either = (False, True)
    thinking = {"content": "text", "reasoning_content": _THOUGHT}
    late_in_a_chat = [_USER, _ANSWER, _USER, _SYSTEM, _ANSWER, _SYSTEM, _USER]
    late_in_a_loop = [_USER, *_call("a", **thinking), *_call("b"), _SYSTEM]
    return [
        _Trial([[_USER, _ANSWER, _USER]], {"typed_parts": either, "fill_variables": either}, must_extend=False),
        _Trial([[_USER, _USER, _ANSWER, _ANSWER, _USER]], {"join_turns": either}, must_extend=False),
        _Trial(
            [[_USER, *_call("a"), *_call("b"), _ANSWER, _USER]],
            {
                "results_as_user": either,
                "spelling": (None, spelling),
                "fill_variables": either,
                "short_ids": either,
                "string_arguments": either,
            },
            must_extend=False,
        ),
        _Trial(
            [[_SYSTEM, _SYSTEM, _USER, *_call("a"), _ANSWER, _USER]],
            {"join_turns": either, "first_system": ("kept", "joined", "as user")},
        ),
        _Trial([[_USER, *_call("a", "b"), _ANSWER, _USER]], {"one_call_a_turn": either}, must_extend=False),
        _Trial(
            [
                [_USER, *_call("a", content="text"), _ANSWER, _USER],
                [_USER, *_call("a", **thinking), *_call("b", **thinking)],
            ],
            {"remarks": ("beside the call", "in a turn before", "in the result")},
        ),
        _Trial(
            [[_USER, *_call("a"), _USER, _ANSWER, _USER]],
            {"user_after_result": ("directly", "after an empty answer", "in the result")},
            must_extend=False,
        ),
        _Trial(
            [late_in_a_chat, [_SYSTEM, *late_in_a_chat], late_in_a_loop],
            {"late_system": ("kept", "as user", "in a result, or as user")},
        ),
    ]


class Prober:
    def __init__(self, render: Render, format: Format, *, with_tools: bool) -> None:
        self._render, self._format = render, format
        self._tools = [_TOOL] if with_tools else []

    def repairs(self, *, tools_as_text: bool) -> Repairs:
        """Settle one feature of conversations after another, each with the mildest repair that serves it best."""
        settled = Repairs(tools_as_text=tools_as_text)
        for trial in _trials(_spelling_of(self._format)):
            settled = self._best(settled, trial)
        return self._with_reasoning_shown(self._with_results_marked(settled))

    def _best(self, settled: Repairs, trial: _Trial) -> Repairs:
        tried = {}
        for repairs in _variants(settled, trial.choices):
            tried[repairs] = self._faults(repairs, trial)
            if not any(tried[repairs]):
                break
        return min(tried, key=tried.__getitem__)

    def _faults(self, repairs: Repairs, trial: _Trial) -> _Faults:
        """Render each conversation as it stands before each answer, and at its end."""
        refused = missing = rewritten = thoughts_lost = 0
        for messages in trial.conversations:
            previous = ""
            for end in _turn_ends(messages):
                outline = Outline(Conversation(messages[:end], self._tools))
                rendering = self._rendering(outline, repairs)
                if rendering is None:
                    refused += 1
                    continue
                missing += len(outline.missing_from(rendering))
                if trial.must_extend and not (rendering.startswith(previous) and outline.is_in_order(rendering)):
                    rewritten += 1
                thoughts = sum("reasoning_content" in message for message in messages[:end])
                thoughts_lost += max(0, thoughts - rendering.count(_THOUGHT))
                previous = through_last_label(rendering)
        return _Faults(refused, missing, rewritten, thoughts_lost)

    def _with_results_marked(self, settled: Repairs) -> Repairs:
        """SmolLM3's template shows a result just as the user's words, which the model often takes for a new request."""
        call, result = _call("a")
        as_result, as_user = (
            self._rendering(Outline(Conversation([_USER, call, last], self._tools)), settled)
            for last in (result, _USER)
        )
        return replace(settled, results_as_user=True) if as_result and as_result == as_user else settled

    def _with_reasoning_shown(self, settled: Repairs) -> Repairs:
        """Ministral's template takes reasoning only as a part of the content."""
        outline = Outline(Conversation([_USER, _ANSWER | {"reasoning_content": _THOUGHT}, _USER], self._tools))
        for repairs in (settled, replace(settled, reasoning_as_part=True)):
            rendering = self._rendering(outline, repairs) or ""
            as_json = re.search(f"""['"]: ?['"]{_THOUGHT}""", rendering)
            if _THOUGHT in rendering and not as_json and not outline.missing_from(rendering):
                return repairs
        return settled

    def _rendering(self, outline: Outline, repairs: Repairs) -> str | None:
        try:
            rendering = self._render(outline.conversation, repairs)
        except Exception:  # a template is a program, and may raise anything
            return None
        return None if is_garbled(rendering) else rendering


def _turn_ends(messages: list[Json]) -> list[int]:
    """Return the lengths at which the model is asked for an answer."""
    roles = [message["role"] for message in messages] + ["assistant"]
    return [end for end in range(1, len(roles)) if roles[end] == "assistant" and roles[end - 1] != "assistant"]


def _variants(settled: Repairs, choices: Mapping[str, Sequence[Any]]) -> Iterator[Repairs]:
    """Yield each combination of the choices, the last varying first. A repair that is settled is not taken back."""
    remaining = []
    for name, values in choices.items():
        current = values.index(getattr(settled, name))
        remaining.append(values[current:])
    for values in product(*remaining):
        yield replace(settled, **dict(zip(choices, values, strict=True)))


def _spelling_of(format: Format) -> CallSyntax:
    """Return the model's own way to write a call, if its arguments are JSON or Python."""
    own = format.calls[0]
    return own if own.arguments in ("json", "envelope", "python") else hermes.CALL


def fallbacks(repairs: Repairs, format: Format) -> list[Repairs]:
    """List repairs for what the made-up conversations lack, such as a tool with no description, the mildest first."""
    filled = replace(repairs, fill_tools=True)
    spelled = replace(filled, spelling=_spelling_of(format), remarks="beside the call")
    strict = replace(filled, fill_variables=True, short_ids=True, late_system="as user", join_turns=True)
    return [
        filled,
        replace(repairs, typed_parts=True),  # for an empty answer
        replace(repairs, first_system="as user"),  # for a conversation that no user's message opens
        strict,
        spelled,
        replace(strict, spelling=spelled.spelling, results_as_user=True, first_system="as user"),
    ]
