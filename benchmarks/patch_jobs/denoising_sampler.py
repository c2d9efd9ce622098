"""Draw samples from a small denoising diffusion model."""

import numpy as np
import tensorflow as tf

TIMESTEPS = 150
WIDTH = 256


class Denoiser(tf.Module):
    def __init__(self, seed):
        super().__init__()
        rng = np.random.default_rng(seed)
        self.projection = rng.standard_normal((WIDTH, 2 * WIDTH), dtype=np.float32) / 16
        self.readout = tf.Variable(rng.standard_normal((2 * WIDTH, WIDTH), dtype=np.float32) / 24)
        self.time_embedding = tf.Variable(rng.random((TIMESTEPS, WIDTH), dtype=np.float32))
        self.betas = tf.linspace(1e-4, 2e-2, TIMESTEPS)

    @tf.function
    def reverse_step(self, latents, t):
        beta = tf.gather(self.betas, t)
        hidden = latents + tf.gather(self.time_embedding, t)
        noise = tf.tanh(tf.matmul(hidden, self.projection)) @ self.readout
        return (latents - beta * noise) * tf.math.rsqrt(1.0 - beta)

    def sample(self, count):
        latents = tf.random.stateless_normal([count, WIDTH], seed=[4, 2])
        for t in reversed(range(TIMESTEPS)):
            latents = self.reverse_step(latents, t)
            if t % 30 == 0:
                print(f"t={t:3d} spread={latents.numpy().std():.4f}")
        return latents.numpy()


if __name__ == "__main__":
    samples = Denoiser(seed=17).sample(64)
    print(f"mean magnitude {np.abs(samples).mean():.4f}")
