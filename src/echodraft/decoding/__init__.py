"""The verify loop on tokens, and the layers that turn text into tokens and back."""
