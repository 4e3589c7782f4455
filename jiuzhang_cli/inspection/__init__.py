"""Looking inside: masks, traces and benchmarks."""
