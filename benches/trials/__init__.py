"""The parts of conditions.py."""
