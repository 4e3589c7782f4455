"""Looking at runs: benchmarks."""
