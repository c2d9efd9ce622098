"""A ranking model is trained on batches of candidates that belong to one query.

After tensorflow/tensorflow#36877, on TensorFlow 2.22.
"""

import tensorflow as tf

FEATURES = 4096
LIST_SIZE = 16
IMPRESSIONS = 40_000


def read_impression(index):
    """Make one row of the click log, in which most queries are rare."""
    popular = index % 2 == 0
    query = tf.where(popular, index % 40, 1000 + index // 6)
    features = tf.random.stateless_uniform([FEATURES], tf.stack([index, 7]))
    return query, features, tf.cast(features[0] > 0.7, tf.float32)


def candidate_lists():
    rows = tf.data.Dataset.range(IMPRESSIONS).map(read_impression).shuffle(256, seed=1)
    lists = rows.group_by_window(  # cause
        key_func=lambda query, features, clicked: query,  # cause
        reduce_func=lambda _, window: window.batch(LIST_SIZE, drop_remainder=True),  # cause
        window_size=LIST_SIZE,  # cause
    )
    return lists.prefetch(2)


class Ranker(tf.Module):
    def __init__(self):
        super().__init__()
        self.weights = tf.Variable(tf.zeros([FEATURES]))

    @tf.function
    def learn(self, features, clicked):
        with tf.GradientTape() as tape:
            scores = tf.linalg.matvec(features, self.weights)
            loss = -tf.reduce_sum(clicked * tf.nn.log_softmax(scores))
        self.weights.assign_sub(1e-3 * tape.gradient(loss, self.weights))
        return loss


def main():
    ranker = Ranker()
    for step, (_, features, clicked) in enumerate(candidate_lists()):
        loss = ranker.learn(features, clicked)
        if step % 500 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
