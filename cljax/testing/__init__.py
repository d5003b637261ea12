"""Checks that a method keeps the loop's contract. The built-in methods pass the same ones."""

from cljax.testing.checks import check_method
from cljax.testing.problems import SmallConvNet, digit_tasks

__all__ = ["SmallConvNet", "check_method", "digit_tasks"]
