"""The opening words of the details and notes that the one-screen report leaves out."""

NO_GPU = "No GPU"
NO_TENSORFLOW = "The job never imported TensorFlow"
WHAT_GREW = "What grew most"  # the screen names what held the most instead


def is_aside(text: str) -> bool:
    return text.startswith((NO_GPU, NO_TENSORFLOW, WHAT_GREW))
