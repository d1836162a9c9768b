"""Each folder answers one question. Run a script from the repository's root: `python -m benchmarks.speed.race`."""
