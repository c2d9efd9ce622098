"""Loops whose hooked calls repeat, so that the ledger logs most of them."""

import tensorflow as tf

weight = tf.Variable(1.0)
scale = tf.function(lambda x: x * 2.0)
ones = tf.data.Dataset.from_tensors(1.0)

# An element and a function call make one step, with a tape and an assignment.
for _ in range(3):
    for x in ones.repeat(300):
        with tf.GradientTape():
            scale(x)
        weight.assign_add(x)

# Each call is a step. The two functions share a call site, and only one updates a variable.
update = tf.function(lambda x: weight.assign_add(x))
for function in [scale, scale, update] * 200:
    function(x)

# The last of many tapes from one line stays open.
for step, _ in enumerate(ones.repeat(3000)):
    if step <= 200:
        tape = tf.GradientTape()
        tape.__enter__()  # open
        if step < 200:
            tape.__exit__(None, None, None)
