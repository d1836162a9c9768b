"""A workload's prompts as tokens, in a seeded random order."""

import random
import re
from pathlib import Path
from typing import NamedTuple

from echodraft.chat.templates.chat_template import ChatTemplate
from echodraft.tools.inputs.prompt_files import read_samples

LONGEST_PROMPT = 900  # tokens
# The model that wrote these traces was fine-tuned, so their prompts do not say what is wanted.
JSON_INSTRUCTION = (
    'Extract each material in the text as a JSON list of objects with the keys "name", "formula", "acronym", '
    '"description", "structure_or_phase" and "applications". Reply with JSON only.'
)
REWRITING = "Rewrite this paragraph so that it is clearer."


class Example(NamedTuple):
    prompt: list[int]
    answer_tokens: int  # of the answer that the data set recorded


def examples_for(data: Path, workload: str, template: ChatTemplate) -> list[Example]:
    examples = []
    for sample in read_samples([data / "traces" / f"{workload}.jsonl"]):
        chat = sample.prompt
        if workload == "json_extract":
            chat = [{"role": "user", "content": f"{chat[-1]['content']}{JSON_INSTRUCTION}"}]
        prompt = template.encode(chat)
        if len(prompt) <= LONGEST_PROMPT:
            examples.append(Example(prompt, len(template.tokenizer.encode(sample.output))))
    return random.Random(0).sample(examples, len(examples))


def prompts_for(data: Path, workload: str, template: ChatTemplate) -> list[list[int]]:
    return [example.prompt for example in examples_for(data, workload, template)]


def wikitext_paragraphs(data: Path) -> list[str]:
    lines = (data / "wikitext/wiki.valid.raw").read_text("utf-8").splitlines()
    # WikiText puts spaces around punctuation, and marks the signs that stood inside a word or number.
    return [re.sub(r" @(.)@ | ([,.;:)]|'s\b)|(\() ", r"\1\2\3", line.strip()) for line in lines]


def paragraphs_to_rewrite(data: Path, template: ChatTemplate) -> list[list[int]]:
    """Ask for WikiText's paragraphs to be rewritten, those that are about as long as the `rewrite` workload's."""
    paragraphs = wikitext_paragraphs(data)
    chats = [[{"role": "user", "content": f"{REWRITING}\n\n{each}"}] for each in paragraphs if 400 < len(each) < 800]
    return random.Random(0).sample(list(map(template.encode, chats)), len(chats))
