"""Writers of GGUF files with random weights, for both the tests and the benchmarks."""
