"""What one platform does differently from the others."""
