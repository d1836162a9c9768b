"""The jobs that commands do with an engine."""
