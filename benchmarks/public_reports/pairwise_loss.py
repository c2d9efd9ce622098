"""A scorer is trained with a pairwise ranking loss that has a hand-written gradient.

After tensorflow/tensorflow#51354, on TensorFlow 2.22.
"""

import tensorflow as tf

ITEMS = 80_000
POSITIVES = 600


def pairwise_loss(scores, positives):
    @tf.custom_gradient  # cause
    def loss_of(scores):
        total = tf.zeros([])
        slope = tf.zeros_like(scores)
        for index in positives:
            margin = scores - scores[index] + 1  # cause
            violation = tf.nn.relu(margin)  # cause
            total += tf.reduce_mean(tf.square(violation))  # cause
            slope += 2 * violation / ITEMS  # cause
        return total / len(positives), lambda upstream: upstream * slope / len(positives)

    return loss_of(scores)  # cause


def train_step(weights, features, positives):
    with tf.GradientTape() as tape:  # cause
        loss = pairwise_loss(tf.linalg.matvec(features, weights), positives)  # cause
    weights.assign_sub(0.1 * tape.gradient(loss, weights))
    return float(loss)


def main():
    features = tf.random.normal([ITEMS, 16], seed=0)
    positives = tf.math.top_k(features[:, 0], POSITIVES).indices.numpy().tolist()
    weights = tf.Variable(tf.zeros([16]))
    for step in range(5):
        print(f"step {step}: loss {train_step(weights, features, positives):.4f}")


if __name__ == "__main__":
    main()
