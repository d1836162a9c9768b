"""A sweep over tiny models of every architecture in llama.cpp."""
