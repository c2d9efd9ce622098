"""Rules about the memory that tf.data stages hold."""
