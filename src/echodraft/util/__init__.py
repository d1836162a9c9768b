"""Plumbing that knows nothing of models: errors, files, progress and the machine."""
