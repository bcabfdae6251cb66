"""The parts of compare.py, and what the other benchmarks share with it."""
