"""What the tests and the benchmarks share: real servers, sample files and failure scenarios."""
