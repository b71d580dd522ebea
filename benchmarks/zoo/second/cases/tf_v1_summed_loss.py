"""Graph-mode regression whose loss is summed over the batch."""
import hashlib

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
rng = np.random.default_rng(8)
true_weights = rng.normal(size=(4, 1))
features, price = tf.placeholder(tf.float32, (None, 4)), tf.placeholder(tf.float32, (None, 1))
weights, bias = tf.Variable(tf.zeros((4, 1))), tf.Variable(0.0)
cost = tf.reduce_sum(tf.squared_difference(tf.matmul(features, weights) + bias, price))
train = tf.train.GradientDescentOptimizer(0.01).minimize(cost)

sess = tf.Session()
sess.run(tf.global_variables_initializer())
for step in range(60):
    x = rng.normal(size=(16 if step < 15 else 512, 4))
    feed = {features: x, price: x @ true_weights + 0.3 * rng.normal(size=(len(x), 1))}
    loss, _ = sess.run([cost, train], feed)
arrays = sess.run([weights, bias])
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
