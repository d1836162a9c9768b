"""Finding the templates that cannot be told not to think."""

from echodraft.chat.parsing.parser import open_reasoning
from echodraft.chat.prompter import Prompter
from echodraft.chat.request import ChatRequest
from echodraft.config.request import thinking_variables
from echodraft.util.errors import EchodraftError


def always_opens_reasoning(prompter: Prompter) -> bool:
    """Tell whether the template begins a thought even when it is told not to. Only a budget of 0 then closes it."""
    probe = ChatRequest([{"role": "user", "content": "Hello."}], variables=thinking_variables(False))
    try:
        rendered = prompter.counter.encode(probe).rendered
    except EchodraftError:  # a request's own rendering reports what is wrong
        return False
    return bool(rendered and open_reasoning(prompter.format, rendered.text))
