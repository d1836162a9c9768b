"""Engines that run a model for the verify loop, and finding and converting models."""
