"""What Python's own objects keep."""
