class Misuse(Exception):
    """tfleak was asked for something that it cannot do. The text names the cause and the remedy."""
