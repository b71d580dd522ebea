"""How each framework spells the few words that remedies are made of, in a given file."""

from __future__ import annotations

import ast
import re
import string
import sys

from nanguard.remedies.source import same_code
from nanguard.remedies.syntax import Syntax

# `$a.b.c` is written with whatever name the file has imported for it.
_NUMPY = {
    "axis": "axis",
    "keep": "keepdims",
    "floor": "$numpy.maximum({x}, {low})",
    "cap": "$numpy.minimum({x}, {high})",
    "clip": "$numpy.clip({x}, {low}, {high})",
    "where": "$numpy.where({test}, {x}, {other})",
    "sqrt": "$numpy.sqrt({x})",
    "sum": "$numpy.sum({x}{options})",
    "max": "$numpy.max({x}{options})",
    "var": "$numpy.var({x}{options})",
    "count": "$max($numpy.size({x}), 1)",
    "count_along": "$max($numpy.shape({x})[{axis}], 1)",
    "float32": "{x}.astype($numpy.float32)",
    "float16": "{x}.astype($numpy.float16)",
    "identity": "$numpy.eye({x}.shape[-1], dtype={x}.dtype)",
    "sigmoid": "$numpy.exp(-$numpy.logaddexp(0, -{x}))",
    "log_sigmoid": "-$numpy.logaddexp(0, -{x})",
    "softplus": "$numpy.logaddexp(0, {x})",
    "logsumexp": "$numpy.logaddexp.reduce({x}{options})",
    "log_softmax": "{x} - $numpy.logaddexp.reduce({x}, axis={axis}, keepdims=True)",
}
_WORDS = {
    "numpy": _NUMPY,
    "jax": {word: text.replace("$numpy", "$jax.numpy") for word, text in _NUMPY.items()}
    | {
        "sigmoid": "$jax.nn.sigmoid({x})",
        "log_sigmoid": "$jax.nn.log_sigmoid({x})",
        "softplus": "$jax.nn.softplus({x})",
        "logsumexp": "$jax.nn.logsumexp({x}{options})",
        "log_softmax": "$jax.nn.log_softmax({x}, axis={axis})",
    },
    "torch": {
        "axis": "dim",
        "keep": "keepdim",
        "floor": "{x}.clamp(min={low})",
        "cap": "{x}.clamp(max={high})",
        "clip": "{x}.clamp({low}, {high})",
        "where": "$torch.where({test}, {x}, {other})",
        "sqrt": "{x}.sqrt()",
        "sum": "{x}.sum({options})",
        "max": "{x}.amax({options})",
        "var": "{x}.var({options})",
        "count": "$max({x}.numel(), 1)",
        "count_along": "$max({x}.shape[{axis}], 1)",
        "float32": "{x}.float()",
        "float16": "{x}.half()",
        "identity": "$torch.eye({x}.shape[-1], dtype={x}.dtype, device={x}.device)",
        "sigmoid": "{x}.sigmoid()",
        "log_sigmoid": "$torch.nn.functional.logsigmoid({x})",
        "softplus": "$torch.nn.functional.softplus({x})",
        "logsumexp": "{x}.logsumexp({options})",
        "log_softmax": "{x}.log_softmax(dim={axis})",
    },
    "tensorflow": {
        "axis": "axis",
        "keep": "keepdims",
        "floor": "$tensorflow.maximum({x}, {low})",
        "cap": "$tensorflow.minimum({x}, {high})",
        "clip": "$tensorflow.clip_by_value({x}, {low}, {high})",
        "where": "$tensorflow.where({test}, {x}, {other})",
        "sqrt": "$tensorflow.sqrt({x})",
        "sum": "$tensorflow.reduce_sum({x}{options})",
        "max": "$tensorflow.reduce_max({x}{options})",
        "var": "$tensorflow.math.reduce_variance({x}{options})",
        "count": '$tensorflow.cast($tensorflow.maximum($tensorflow.size({x}), 1), "{dtype}")',
        "count_along": "$tensorflow.cast("
        '$tensorflow.maximum($tensorflow.shape({x})[{axis}], 1), "{dtype}")',
        "float32": "$tensorflow.cast({x}, $tensorflow.float32)",
        "float16": "$tensorflow.cast({x}, $tensorflow.float16)",
        "identity": "$tensorflow.eye($tensorflow.shape({x})[-1], dtype={x}.dtype)",
        "sigmoid": "$tensorflow.sigmoid({x})",
        "log_sigmoid": "$tensorflow.math.log_sigmoid({x})",
        "softplus": "$tensorflow.nn.softplus({x})",
        "logsumexp": "$tensorflow.reduce_logsumexp({x}{options})",
        "log_softmax": "$tensorflow.nn.log_softmax({x}, axis={axis})",
    },
    "keras": {word: text.replace("$numpy", "$keras.ops") for word, text in _NUMPY.items()}
    | {
        "count": '$keras.ops.cast($keras.ops.maximum($keras.ops.size({x}), 1), "{dtype}")',
        "count_along": "$keras.ops.cast("
        '$keras.ops.maximum($keras.ops.shape({x})[{axis}], 1), "{dtype}")',
        "float32": '$keras.ops.cast({x}, "float32")',
        "float16": '$keras.ops.cast({x}, "float16")',
        "sigmoid": "$keras.ops.sigmoid({x})",
        "log_sigmoid": "$keras.ops.log_sigmoid({x})",
        "softplus": "$keras.ops.softplus({x})",
        "logsumexp": "$keras.ops.logsumexp({x}{options})",
        "log_softmax": "$keras.ops.log_softmax({x}, axis={axis})",
    },
}
# What a patch may import, under the usual names. A package comes after its parts.
FRAMEWORKS = frozenset(_WORDS)
MODULES = {
    "np": "numpy",
    "jnp": "jax.numpy",
    "jax": "jax",
    "torch": "torch",
    "tf": "tensorflow",
    "keras": "keras",
}

Piece = ast.expr | str


class Spelling:
    def __init__(self, framework: str, syntax: Syntax) -> None:
        self._syntax = syntax
        self._imports = {
            name: re.sub(r"\.compat\.v\d", "", dotted)
            for name, dotted in syntax.imports.items()
            if not syntax.stored[name]
        }
        packages = {dotted.partition(".")[0] for dotted in self._imports.values()}
        portable = "keras" in packages and framework not in packages
        portable &= hasattr(sys.modules.get("keras"), "ops")  # Keras 2 has none.
        self.dialect = "keras" if portable else framework
        self._words = _WORDS[self.dialect]

    def write(self, template: str, options: str = "", dtype: str = "", **pieces: Piece) -> str:
        """Fills a template, or that of a word, with as few brackets as keep the meaning."""
        template = self._words.get(template, template)
        template = re.sub(r"\$([\w.]+)", lambda found: self._name(found[1]), template)
        template = template.replace("{dtype}", dtype)
        template = template.replace("({options}", "({first_options}")
        texts = {name: self.text(piece) for name, piece in pieces.items()}
        parts = []
        for literal, field, *_ in string.Formatter().parse(template):
            extra = {"options": options, "first_options": options.removeprefix(", "), None: ""}
            parts += [literal, extra[field] if field in extra else f"({texts[str(field)]})"]
        meaning = f"({''.join(parts)})"
        for at in range(1, len(parts), 2):
            bare = [*parts[:at], parts[at][1:-1], *parts[at + 1 :]]
            if parts[at].startswith("(") and same_code(f"({''.join(bare)})", meaning):
                parts = bare
        return "".join(parts)

    def text(self, piece: Piece) -> str:
        return piece if isinstance(piece, str) else self._syntax.source.text_of(piece)

    def options(self, axis: Piece | None, keep: Piece | None = None) -> str:
        """The arguments of a reduction, after its operand."""
        given = {"axis": axis, "keep": keep}.items()
        return "".join(f", {self._words[word]}={self.text(each)}" for word, each in given if each)

    def _name(self, dotted: str) -> str:
        if "." not in dotted:  # a builtin, which the file may have hidden
            if self._syntax.stored[dotted] or dotted in self._syntax.imports:
                return f'__import__("builtins").{dotted}'
            return dotted
        for names in (self._imports, MODULES):
            found = [
                name + dotted.removeprefix(full)
                for name, full in names.items()
                if f"{dotted}.".startswith(f"{full}.")
            ]
            if found:
                return min(found, key=len)
        raise ValueError(f"no module provides {dotted}")
