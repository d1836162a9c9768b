"""Choosing a token from a row of logits: a chain of steps, and then one draw."""
