"""Markov chain Monte Carlo estimates the shared mean of a model with many random effects.

After tensorflow/probability#1836, on TensorFlow 2.15.
"""

import tensorflow as tf
import tensorflow_probability as tfp

GROUPS = 40_000
DRAWS = 1500


def make_kernel(observed):
    def log_posterior(mean, effects):
        misfit = tf.reduce_sum(tf.square(observed - mean - effects))
        return -0.5 * (misfit + tf.reduce_sum(tf.square(effects)) + tf.square(mean))

    proposal = tfp.mcmc.random_walk_uniform_fn(scale=0.005)
    return tfp.mcmc.RandomWalkMetropolis(log_posterior, new_state_fn=proposal)


@tf.function(autograph=False)
def draw_means(observed):
    start = [tf.zeros([]), tf.zeros([GROUPS])]
    means, effects = tfp.mcmc.sample_chain(  # cause
        DRAWS,
        start,
        kernel=make_kernel(observed),
        trace_fn=None,
        seed=1,  # cause
    )
    return means, effects


def main():
    observed = tf.random.normal([GROUPS], mean=0.3, stddev=1.4, seed=0)
    means, _ = draw_means(observed)  # cause
    print(f"posterior mean {tf.reduce_mean(means[DRAWS // 2 :]):.3f}")


if __name__ == "__main__":
    main()
