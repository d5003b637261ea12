"""Files, buckets and locks."""
