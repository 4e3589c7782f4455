"""The engines that a benchmark can time. Each module is imported only in its own worker process."""
