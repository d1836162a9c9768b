"""Prompts on topics drawn from the model's own vocabulary.

A head is short of examples, and learns little of a token that it has not met. Fixed prompts soon repeat their words.
"""

import random
import re

from echodraft.models.tokenizer import Tokenizer
from echodraft.tools.inputs.samples import Sample

_WORD = re.compile(rb" [a-z]{6,}")
_MOST_WORDS = 8000  # tokenizers learn common words first
_FORMS = (
    "What does {} have to do with {}?",
    "Explain {} to a beginner, with an everyday example.",
    "I have a problem with {} and {}. What should I do?",
    "Tell me a story in which {} and {} matter.",
    "What is the history of {}?",
    "Give me practical advice on {}.",
    "Write a paragraph of a magazine article on {}, {} and {}.",
    "Why do people disagree about {}?",
    "How does {} work, and what can go wrong?",
    "Write a friendly message to a colleague about {} and {}.",
    "What are some good ideas that involve {}?",
    "Is it true that {} leads to {}? Explain.",
    "Describe a scene with {}, {} and {}.",
    "Ask a hard question about {} and {}, and answer it.",
    "Summarise what science knows about {}.",
    "What is the difference between {} and {}?",
)


def topic_prompts(tokenizer: Tokenizer, count: int) -> list[Sample]:
    """A vocabulary with no English words gives none."""
    words = [piece[1:].decode() for piece in tokenizer.pieces if _WORD.fullmatch(piece)][:_MOST_WORDS]
    if not words:
        return []
    choose = random.Random(0)
    texts = (_FORMS[number % len(_FORMS)].format(*choose.choices(words, k=3)) for number in range(count))
    return [Sample.of_message(f"topic {number}", "", text) for number, text in enumerate(texts, 1)]
