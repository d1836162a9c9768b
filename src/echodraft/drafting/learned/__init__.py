"""The draft head that `echodraft learn` makes: its file, and running it."""
