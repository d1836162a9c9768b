"""`echodraft learn`: making a draft head from a model's own answers."""
