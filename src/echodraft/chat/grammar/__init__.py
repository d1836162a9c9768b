"""Constrained decoding: which tokens may come next under a schema, a grammar, strict tools or a reasoning budget."""
