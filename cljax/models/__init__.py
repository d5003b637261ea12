"""Flax backbones and heads."""
