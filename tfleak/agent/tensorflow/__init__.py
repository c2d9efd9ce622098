"""Listens to TensorFlow and Keras, and describes what the job builds with them."""
