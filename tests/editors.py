"""A scripted model for `echodraft edit`."""

from families import Actor


class Editor(Actor):
    """Its turn has been begun for it, with the line that opens the code block."""

    def __call__(self, history):
        start = history.index(1) + 1 if 1 in history else len(history)
        begun = bytes(history[start:]).partition(b"\n")
        return super().__call__([*history[:start], *begun[2]] if begun[1] else [])
