"""Saves a small checkpoint in each format, with the framework's own functions.

A poisoned one has one tensor with 2 NaN, 1 +inf and 3 -inf, whose name contains "head".
"""

import argparse
import gzip
import pickle
import warnings
from functools import partial

import numpy as np

SHAPE = (8, 6)
COUNTS = {"nan": 2, "posinf": 1, "neginf": 3}


def values(poisoned=False, shape=SHAPE):
    array = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    if poisoned:
        array.flat[[1, -1, 7, 9, 20, 30]] = [np.nan, np.nan, np.inf, -np.inf, -np.inf, -np.inf]
    return array


def arrays(poisoned):
    return {"body": values(), "count": np.arange(4), "head": values(poisoned)}


def npy(folder, poisoned):
    np.save(folder / "head.npy", np.asfortranarray(values(poisoned).astype(">f8")))
    return folder / "head.npy"


def npz(folder, poisoned, save=np.savez):
    save(folder / "model.npz", **arrays(poisoned))
    return folder / "model.npz"


def safetensors(folder, poisoned):
    import torch
    from safetensors.torch import save_file

    tensors = {name: torch.from_numpy(array) for name, array in arrays(poisoned).items()}
    save_file(tensors | {"head": tensors["head"].bfloat16()}, folder / "model.safetensors")
    return folder / "model.safetensors"


def safetensors_sharded(folder, poisoned):
    import torch
    from huggingface_hub import save_torch_state_dict

    tensors = {name: torch.from_numpy(array) for name, array in arrays(poisoned).items()}
    save_torch_state_dict(tensors, folder, max_shard_size=200)
    return folder / "model.safetensors.index.json"


def torch_file(folder, poisoned, **options):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 6)).sum().backward()
    optimizer.step()
    optimizer.state[model[0].weight]["head"] = torch.from_numpy(values(poisoned))
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, out=folder, device=torch.device("cpu")),
        "random": (np.random.get_state(), np.random.default_rng(), torch.get_rng_state()),
        "best": float("inf"),
    }
    torch.save(checkpoint, folder / "model.pt", **options)
    return folder / "model.pt"


def lightning(folder, poisoned):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.body = torch.nn.Linear(2, 1)
            self.register_buffer("head", torch.from_numpy(values(poisoned)))

        def training_step(self, batch):
            return self.body(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        max_steps=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, filename="model")],
    )
    trainer.fit(Module(argparse.Namespace(width=2)), torch.utils.data.DataLoader(torch.ones(1, 2)))
    return folder / "model.ckpt"


def keras_model(poisoned, dtype="float32"):
    import keras

    layers = [keras.layers.Dense(8), keras.layers.Dense(6, name="head", dtype=dtype)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.layers[1].kernel.assign(values(poisoned))
    return model


def keras_archive(folder, poisoned):
    keras_model(poisoned).save(folder / "model.keras")
    return folder / "model.keras"


def keras_weights(folder, poisoned):
    keras_model(poisoned, "bfloat16").save_weights(folder / "model.weights.h5")
    return folder / "model.weights.h5"


def keras_sharded(folder, poisoned):
    keras_model(poisoned).save_weights(folder / "model.weights.json", max_shard_size=2e-7)
    return folder / "model.weights.json"


def tensorflow(folder, poisoned):
    import tensorflow as tf

    variables = {name: tf.Variable(array) for name, array in arrays(poisoned).items()}
    tf.train.Checkpoint(**variables).write(str(folder / "ckpt-1"))
    return folder / "ckpt-1"


def tensorflow_v1(folder, poisoned):
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.Variable(tf.cast(values(poisoned), tf.bfloat16), name="head")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "model.ckpt"), global_step=3)
    return folder / "model.ckpt-3"


def jax_tree(poisoned):
    import jax.numpy as jnp
    import optax

    params = {"body": jnp.asarray(values()), "head": jnp.asarray(values(poisoned), jnp.bfloat16)}
    return {"params": params, "optimizer": optax.adam(0.1).init(params), "step": 3}


def flax(folder, poisoned):
    from flax import serialization

    (folder / "model.msgpack").write_bytes(serialization.to_bytes(jax_tree(poisoned)))
    return folder / "model.msgpack"


def orbax(folder, poisoned, **options):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / "3", jax_tree(poisoned))
    return folder / "3"


def orbax_manager(folder, poisoned):
    import orbax.checkpoint as ocp

    state, notes = ocp.args.StandardSave(jax_tree(poisoned)), ocp.args.JsonSave({"epoch": 1})
    with ocp.CheckpointManager(folder) as manager:
        manager.save(3, args=ocp.args.Composite(state=state, notes=notes))
    return folder / "3"


def plain_pickle(folder, poisoned, make=arrays, protocol=None, pack=bytes):
    (folder / "params.pkl").write_bytes(pack(pickle.dumps(make(poisoned), protocol)))
    return folder / "params.pkl"


def torch_tensors(poisoned):
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays(poisoned).items()}


def npy_of_a_dict(folder, poisoned):
    np.save(folder / "params.npy", arrays(poisoned))
    return folder / "params.npy"


def torch_distributed(folder, poisoned):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It says that there is only one process.
        dcp.save({"model": torch_tensors(poisoned), "epoch": 3}, checkpoint_id=folder / "save")
    return folder / "save"


def dynet(folder, poisoned):
    import dynet as dy

    model = dy.ParameterCollection()
    model.add_lookup_parameters((5, 3), name="words")
    model.add_parameters(SHAPE, name="head").set_value(values(poisoned))
    model.save(str(folder / "model.dy"))
    return folder / "model.dy"


SAVERS = {
    "npy": npy,
    "npz": npz,
    "npz_compressed": partial(npz, save=np.savez_compressed),
    "safetensors": safetensors,
    "safetensors_sharded": safetensors_sharded,
    "torch": torch_file,
    "torch_protocol5": partial(torch_file, pickle_protocol=5),
    "torch_legacy": partial(torch_file, _use_new_zipfile_serialization=False),
    "lightning": lightning,
    "keras": keras_archive,
    "keras_weights": keras_weights,
    "keras_sharded": keras_sharded,
    "tensorflow": tensorflow,
    "tensorflow_v1": tensorflow_v1,
    "flax": flax,
    "orbax": orbax,
    "orbax_plain_zarr": partial(orbax, use_ocdbt=False),
    "orbax_zarr3": partial(orbax, use_zarr3=True),
    "orbax_manager": orbax_manager,
    "dynet": dynet,
    "pickle": plain_pickle,
    "pickle_protocol0": partial(plain_pickle, protocol=0),
    "pickle_gzip": partial(plain_pickle, pack=gzip.compress),
    "pickle_jax": partial(plain_pickle, make=jax_tree),
    "pickle_torch": partial(plain_pickle, make=torch_tensors),
    "npy_of_a_dict": npy_of_a_dict,
    "torch_distributed": torch_distributed,
}
