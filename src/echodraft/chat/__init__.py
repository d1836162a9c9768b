"""One request type in, typed events out. This layer knows templates, grammars and text, and no protocol."""
