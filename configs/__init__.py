"""The shipped configs, one for each method."""
