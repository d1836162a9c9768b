"""The benchmark for a real GPU."""
