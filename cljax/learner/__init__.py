"""A saved model that predicts, is evaluated, and learns more."""
