"""Engines that run a model's passes, and nothing else."""
