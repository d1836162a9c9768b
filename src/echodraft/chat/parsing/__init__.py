"""Telling reasoning and tool calls from the text of a model's output, however that is cut into pieces."""
