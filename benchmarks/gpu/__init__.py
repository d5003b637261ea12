"""All that a machine with a GPU should check and measure, in short pieces."""
