"""Stands for `cljax.evaluation`, whose modules have moved."""
