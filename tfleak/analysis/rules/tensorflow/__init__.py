"""Faults in how TensorFlow and Keras are used."""
