"""Sources (files to arrays), scenarios (arrays to tasks) and augmentations."""
