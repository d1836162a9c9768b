"""Each folder answers one question. Run a program from the repository's root: `python -m benchmarks.speed.race`."""
