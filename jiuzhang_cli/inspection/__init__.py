"""Looking inside: masks and benchmarks."""
