"""Measurements: replay, speed, sameness of output and timing leaks."""
