"""From a recording to a Report. Pure: no I/O, no clock, no TensorFlow."""
