"""What a tf.data stage holds, and why."""
