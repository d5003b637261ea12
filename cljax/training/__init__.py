"""The one loop, and what surrounds it: devices, feeding, checkpoints, the run folder."""
