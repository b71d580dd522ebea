"""Graph-mode Gaussian process hyperparameters over small groups of sites."""
import hashlib

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
rng = np.random.default_rng(7)
sites = rng.uniform(0, 4, (18, 4, 5))
values = np.sin(sites) + 0.2 * rng.normal(size=sites.shape)
variances = np.full(sites.shape, 0.1)
variances[6, 1, 2] = -99.0

x, y, noise = (tf.placeholder(tf.float32, (None, 5), name) for name in ("x", "y", "noise"))
with tf.variable_scope("kernel"):
    log_scale = tf.get_variable("log_scale", initializer=0.0)
    log_length = tf.get_variable("log_length", initializer=0.0)
gaps = tf.square(x[:, :, None] - x[:, None, :])
kernel = tf.exp(log_scale - gaps * tf.exp(-log_length)) + tf.linalg.diag(noise)
factor = tf.linalg.cholesky(kernel)
whitened = tf.linalg.triangular_solve(factor, y[..., None])
nll = 0.5 * tf.reduce_mean(tf.square(whitened)) + tf.reduce_mean(tf.log(tf.linalg.diag_part(factor))) + 1
train = tf.train.MomentumOptimizer(0.02, 0.9).minimize(nll, global_step=tf.train.get_or_create_global_step())

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for batch in zip(sites, values, variances):
        _, loss = sess.run([train, nll], dict(zip((x, y, noise), batch)))
    arrays = sess.run(tf.trainable_variables())
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))
