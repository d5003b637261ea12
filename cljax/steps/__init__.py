"""The parts from which methods are made."""
