"""Seeded model outputs that are damaged, or are made of a format's markers in any order."""

import re

from families import call_in, m3_call, thought_in

from echodraft.chat.formats import named_format

_ODDITIES = (
    *"\"'\\{}[]()<>,:= \n\0é😀",
    *("save", "body", "copies", '"name"', '"arguments"', "oops", "null", "True", "NaN", "-", "1e999", "1.10", "007"),
    *("9" * 400 + "+1j", r"\ud83d", r"\ude00", r"\u12", r"\N{x}", r"\x", '"""', "```json", "[" * 300, " " * 40),
)


def fragments_of(format):
    """List the format's markers, the parts of its calls, and values that have troubled parsers."""
    table = named_format(format)
    texts = [*table.markers(calls=True), *(table.answer_tags or ()), call_in(format, "VALUE")]
    whole = [re.sub("INDEX|TYPE", "0", text).replace("NAME", "save").replace("KEY", "body") for text in texts]
    parts = {part for text in whole for part in re.split("VALUE|ARGUMENTS", text) if "(?P" not in part}
    tags = {tag for part in parts for tag in re.findall(r"<[^<>]*>|\[[A-Z_/]+\]", part)}
    return sorted((parts | tags) - {""}) + list(_ODDITIES)


def hostile_output(format, choose):
    fragments = fragments_of(format)
    if choose.random() < 0.25:
        return "".join(choose.choices(fragments, k=choose.randint(1, 12)))
    whole = (call_in(format, 'a "b"\n'), call_in(format, "", 1e300), "Text. ")
    if format == "minimax":
        whole += (m3_call("<body>a</body><copies>2</copies><more><item><a>1</a></item><item></item></more>"),)
    text = choose.choice(["", "", thought_in(format, "Hm.")]) + "".join(choose.choices(whole, k=choose.randint(1, 3)))
    for _ in range(choose.randint(0, 3)):
        at = choose.randrange(len(text) + 1)
        text = text[:at] + choose.choice(["", *fragments]) + text[at + choose.choice([0, 0, 1, 3, 12]) :]
    return text[: choose.randrange(len(text) + 1)] if choose.random() < 0.25 else text
