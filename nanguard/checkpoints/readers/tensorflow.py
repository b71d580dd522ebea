"""TensorFlow checkpoints: an index, and data files beside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nanguard.checkpoints.elements import Element
from nanguard.checkpoints.errors import UnreadableError, require
from nanguard.checkpoints.tensors import Tensor


def read(index: Path) -> Iterator[Tensor]:
    # Its start-up notes would bury the result.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    tf = require("tensorflow", "TensorFlow checkpoints")
    try:
        reader = tf.train.load_checkpoint(str(index.absolute()).removesuffix(".index"))
        shapes = reader.get_variable_to_shape_map()
        for key, dtype in sorted(reader.get_variable_to_dtype_map().items()):
            if dtype.is_floating or dtype.is_complex:
                element = Element.named(dtype.name)
                stats = element.measure(np.asarray(reader.get_tensor(key)).view(element.dtype))
                name = key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
                yield Tensor(name, tuple(shapes[key]), stats)
            elif dtype != tf.variant:
                reader.get_tensor(key)  # Only reading it shows that the file is whole.
    except tf.errors.NotFoundError as error:
        raise UnreadableError(f"a part is missing: {error.message}") from error
    except tf.errors.OpError as error:
        raise UnreadableError(f"truncated or damaged: {error.message}") from error
