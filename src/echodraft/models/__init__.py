"""Finding, downloading and converting models, and their tokenizers."""
