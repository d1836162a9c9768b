"""Chat templates: turning messages into a prompt, also where a template refuses or drops some of them."""
