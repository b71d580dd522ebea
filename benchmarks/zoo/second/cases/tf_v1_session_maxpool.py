"""Graph-mode session classifier with masked max pooling."""
import hashlib

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
rng = np.random.default_rng(15)
clicks, lengths, bought = tf.placeholder(tf.int32, (None, 6)), tf.placeholder(tf.int32, (None,)), tf.placeholder(tf.float32, (None,))
table = tf.Variable(rng.normal(0, 0.3, (30, 8)), dtype=tf.float32)
readout = tf.Variable(rng.normal(0, 0.1, 8), dtype=tf.float32)
best = tf.Variable(np.inf, trainable=False)
padding = tf.log(tf.sequence_mask(lengths, 6, tf.float32))[..., None]
logits = tf.tensordot(tf.reduce_max(tf.nn.embedding_lookup(table, clicks) + padding, 1), readout, 1)
cost = tf.losses.sigmoid_cross_entropy(bought, logits)
confident = tf.cast(logits > 6, tf.float32)
precision = tf.reduce_sum(confident * bought) / tf.reduce_sum(confident)
train = tf.train.AdagradOptimizer(0.1).minimize(cost)
remember = best.assign(tf.minimum(best, cost))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for step in range(120):
        ids = rng.integers(0, 30, (24, 6))
        feed = {clicks: ids, lengths: rng.integers(1, 7, 24), bought: ids[:, 0] % 2}
        loss, _, _ = sess.run([cost, precision, train], feed)
        if step % 40 == 39:
            sess.run(remember, feed)
    arrays = sess.run(tf.trainable_variables())
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))
