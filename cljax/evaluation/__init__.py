"""Accuracies, and the metrics that follow from their matrix."""
