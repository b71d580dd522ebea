import keras
import numpy as np
import tensorflow as tf
from harness import FEATURES, ROWS, Batch, Probe, Run

from nanguard.backends.tensorflow import Guard, clip_by_global_norm

v1 = tf.compat.v1
KERAS_3 = hasattr(keras, "ops")
# Keras 2 sums gradients through a custom gradient, which keeps the graph, and its guard, for ever.
UNSUMMED = {} if KERAS_3 else {"skip_gradients_aggregation": True}
START = np.full((FEATURES, 1), 0.1, np.float32)


def loss_of(w, b, batch):
    x, y, scale, shift, root = batch
    error = tf.reduce_mean((tf.matmul(x, w) + b - y) ** 2)
    return scale * error + shift + 1e-3 * tf.sqrt(root * tf.reduce_sum(w**2))


class Linear(keras.layers.Layer):
    def __init__(self):
        super().__init__(name="linear")
        start = keras.initializers.Constant(0.1)
        self.w = self.add_weight(name="w", shape=START.shape, initializer=start)
        self.b = self.add_weight(name="b", shape=(1,), initializer="zeros")
        self.mean = self.add_weight(
            name="mean", shape=(FEATURES,), initializer="zeros", trainable=False
        )

    def loss(self, batch):
        self.mean.assign(0.9 * self.mean + 0.1 * tf.reduce_mean(batch.x, 0))
        return loss_of(self.w, self.b, batch)


class EagerRun(Run):
    Guard = Guard
    framework = "tensorflow"
    leaks = tf.__version__.startswith("2.15.")  # some objects for each operation, with no guard

    def __init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True):
        self.model = model = Linear()
        self.optimizer = {"adam": keras.optimizers.Adam, "sgd": keras.optimizers.SGD}[optimizer](lr)
        self.optimizer.build(model.trainable_variables)
        if guard is not None:
            guard.protect(self.optimizer, model)

        def train_step(batch):
            with tf.GradientTape() as tape:
                loss = model.loss(batch)
            if guard is not None and not watch:
                guard.observe(loss)
            gradients = tape.gradient(loss, model.trainable_variables)
            self.optimizer.apply_gradients(
                zip(gradients, model.trainable_variables, strict=True), **UNSUMMED
            )
            return loss

        step = self.compile(train_step)
        self.train_step = guard.watch(step) if guard is not None and watch else step

    def compile(self, step):
        return step

    def step(self, batch):
        self.train_step(Batch(*map(tf.constant, batch)))

    def weights(self):
        return [self.model.w.numpy(), self.model.b.numpy()]

    def state(self):
        slots = [each for each in self.optimizer.variables if each.name != "learning_rate"]
        return [np.array(each.numpy()) for each in (*self.model.variables, *slots)]

    def set_lr(self, lr):
        self.optimizer.learning_rate = lr

    def set_w(self, w):
        self.model.w.assign(w)


class FunctionRun(EagerRun):
    compiled = True

    def compile(self, step):
        return tf.function(step, autograph=False)


class SessionRun(Run):
    Guard = Guard
    framework = "tensorflow"
    compiled = True

    def __init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True):
        self.lr = lr
        with tf.Graph().as_default() as graph:
            shapes = (ROWS, FEATURES), (ROWS, 1), (), (), ()
            self.inputs = Batch(*(v1.placeholder(tf.float32, shape) for shape in shapes))
            self.rate = v1.placeholder(tf.float32, ())
            self.w, self.b = v1.Variable(START, name="w"), v1.Variable([0.0], name="b")
            mean = v1.Variable(np.zeros(FEATURES, np.float32), trainable=False, name="mean")
            moved = mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(self.inputs.x, 0))
            kinds = {"adam": v1.train.AdamOptimizer, "sgd": v1.train.GradientDescentOptimizer}
            trainer = kinds[optimizer](self.rate)
            loss = loss_of(self.w, self.b, self.inputs)
            if guard is not None:
                guard.protect(trainer)
                if not watch:
                    guard.observe(loss)
            with tf.control_dependencies([moved]):
                self.train_op = trainer.minimize(loss)
            self.variables = v1.global_variables()
            self.session = v1.Session()
            self.session.run(v1.global_variables_initializer())
        graph.finalize()

    def step(self, batch):
        feed = dict(zip(self.inputs, batch, strict=True))
        self.session.run(self.train_op, {**feed, self.rate: self.lr})

    def weights(self):
        return [each.copy() for each in self.session.run([self.w, self.b])]

    def state(self):
        return [np.array(each) for each in self.session.run(self.variables)]

    def set_lr(self, lr):
        self.lr = lr

    def set_w(self, w):
        self.session.run(self.w.initializer, {self.w.initializer.inputs[1]: w})


def descend(w, gradients, max_norm):
    return [(clip_by_global_norm(gradients, max_norm)[0][0] if max_norm else gradients[0], w)]


def loss_with(w, gradient):
    """Its value is 1, whatever its gradient."""
    flat = tf.custom_gradient(
        lambda w, g: (tf.constant(1.0), lambda upstream: (upstream * g, None))
    )
    return flat(tf.convert_to_tensor(w), gradient)


class EagerProbe(Probe):
    Guard = Guard
    has_loss_scale = KERAS_3  # Keras 2's stays at 1 or above, and so cannot collapse

    def __init__(self, guard, *, max_norm=None, adam_epsilon=None, loss_scale=None):
        self.w = w = tf.Variable(tf.zeros(3))
        optimizer = keras.optimizers.SGD(1.0)
        if adam_epsilon is not None:
            optimizer = keras.optimizers.Adam(1.0, epsilon=adam_epsilon)
        if loss_scale is not None:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, loss_scale)
        guard.protect(optimizer).build([w])

        def update(gradient, losses):
            for each in losses:
                guard.observe(each)
            with tf.GradientTape() as tape:
                loss = loss_with(w, gradient)
                loss = loss if loss_scale is None else optimizer.scale_loss(loss)
            optimizer.apply_gradients(descend(w, tape.gradient(loss, [w]), max_norm))

        self.update = guard.watch(self.compile(update))

    compile = EagerRun.compile

    def step(self, gradient, observe=()):
        self.w.assign(tf.zeros(3))
        self.update(tf.constant(gradient, tf.float32), list(map(tf.constant, observe)))
        return self.w.numpy()


class FunctionProbe(EagerProbe):
    compile = FunctionRun.compile


class SessionProbe(Probe):
    Guard = Guard
    has_loss_scale = False  # a v1 scaler withholds its overflows before the guard sees them

    def __init__(self, guard, *, max_norm=None, adam_epsilon=None):
        with tf.Graph().as_default():
            self.w = w = v1.Variable(tf.zeros(3))
            self.gradient, self.losses = (v1.placeholder(tf.float32, [n]) for n in (3, 2))
            optimizer = v1.train.GradientDescentOptimizer(1.0)
            if adam_epsilon is not None:
                optimizer = v1.train.AdamOptimizer(1.0, epsilon=adam_epsilon)
            guard.protect(optimizer)
            for each in tf.unstack(self.losses):
                guard.observe(each)
            gradients = tf.gradients(loss_with(w, self.gradient), [w])
            self.update = optimizer.apply_gradients(descend(w, gradients, max_norm))
            self.session = v1.Session()
            self.session.run(v1.global_variables_initializer())

    def step(self, gradient, observe=()):
        self.session.run(self.w.initializer)
        losses = np.resize(observe or [1.0], 2)  # the graph always observes two
        self.session.run(self.update, {self.gradient: gradient, self.losses: losses})
        return self.session.run(self.w).copy()


PROBES = {"function": FunctionProbe, "eager": EagerProbe, "session": SessionProbe}
RUNS = {"function": FunctionRun, "eager": EagerRun, "session": SessionRun}


def clip(arrays, max_norm):
    clipped, norm = clip_by_global_norm([tf.constant(each) for each in arrays], max_norm)
    return [each.numpy() for each in clipped], float(norm)
