"""Plan-to-plan passes, and the kernels that run a plan on one device."""
