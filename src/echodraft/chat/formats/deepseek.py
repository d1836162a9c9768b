"""DeepSeek: JSON in V3, R1 and V3.1, and its own markup, DSML, from V3.2 on."""

from dataclasses import replace

from echodraft.chat.formats.definition import CallSyntax, Format, Tags

_V31 = CallSyntax(
    "<｜tool▁call▁begin｜>",
    "json",
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    head=r"(function<｜tool▁sep｜>)?(?P<name>[^\s<`]+)\s*(```json|<｜tool▁sep｜>)",
    closers=("```", "<｜tool▁call▁end｜>"),
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
_V3 = replace(
    _V31,
    written="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
    sign="```json",
)


def _dsml(mark: str, section: str, sign: str) -> CallSyntax:
    parameters = Tags(
        f'<{mark}parameter name="',
        ">",
        f"</{mark}parameter>",
        (f"</{mark}invoke>", '"/>'),
        f'<{mark}parameter name="KEY" string="TYPE">VALUE</{mark}parameter>\n',
        key=r'(?P<key>[^"]*)"(\s+string="(?P<type>\w+)")?',
        type_names=("true", "false"),
    )
    return CallSyntax(
        f'<{mark}invoke name="',
        parameters,
        f'<{mark}invoke name="NAME">\nARGUMENTS</{mark}invoke>\n',
        head_ends=('">', '"/>'),
        section=(f"<{mark}{section}>\n", f"</{mark}{section}>"),
        sign=sign,
    )


_DSML = (
    _dsml("｜DSML｜", "function_calls", "function_calls>"),
    _dsml("｜DSML｜", "tool_calls", "tool_calls>"),
    _dsml("｜DSML｜ ", "calls", " calls>"),
)
FORMAT = Format("deepseek", ("｜DSML｜", "tool▁call▁begin"), (*_DSML, _V3, _V31), ignored=("<｜end▁of▁sentence｜>",))
