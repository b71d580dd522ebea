"""The figures of any bit patterns in exact integer arithmetic, and a source of awkward patterns."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

DTYPES = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}
NAN, INF = float("nan"), float("inf")


def bits_of(array):
    return array.view(f"u{array.itemsize}")


def fields_of(dtype):
    """The widths of the mantissa and of the exponent."""
    info = ml_dtypes.finfo(dtype)
    return info.nmant, info.nexp


def exact_figures(array):
    mantissa_bits, exponent_bits = fields_of(array.dtype)
    all_ones = (1 << exponent_bits) - 1
    nan = posinf = neginf = top = squares = 0
    patterns, counts = np.unique(bits_of(array), return_counts=True)
    for bits, count in zip(patterns.tolist(), counts.tolist(), strict=True):
        mantissa, exponent = bits % (1 << mantissa_bits), (bits >> mantissa_bits) & all_ones
        if exponent < all_ones:
            units = (mantissa + (1 << mantissa_bits)) << (exponent - 1) if exponent else mantissa
            top, squares = max(top, units), squares + count * units**2
        elif mantissa:
            nan += count
        elif bits >> (mantissa_bits + exponent_bits):
            neginf += count
        else:
            posinf += count
    unit = Fraction(1, 2 ** (all_ones // 2 - 1 + mantissa_bits))
    norm = Fraction(math.isqrt(squares << 80), 1 << 40) * unit
    return nan, posinf, neginf, float(top * unit), float(norm) if norm < 2**1024 - 2**970 else INF


def assert_figures(found, expected):
    if hasattr(found, "bad"):
        found = found.nan, found.posinf, found.neginf, found.absmax, found.norm
    assert tuple(found[:4]) == tuple(expected[:4])
    assert found[4] == pytest.approx(expected[4], rel=1e-4, abs=0)


def random_array(dtype, size, centre, spread, faults, seed):
    """Random mantissas and signs, with exponent fields near `centre`, and NaN and Inf planted."""
    mantissa_bits, exponent_bits = fields_of(dtype)
    all_ones = (1 << exponent_bits) - 1
    rng = np.random.default_rng(seed)
    # Python itself cannot see float64 subnormals once DyNet is loaded, so they are tested apart.
    lowest = int(dtype.itemsize == 8)
    exponents = np.clip(centre + rng.integers(-spread, spread + 1, size), lowest, all_ones - 1)
    mantissas = rng.integers(1 << mantissa_bits, size=size)
    for place in rng.integers(size, size=faults) if size else ():
        exponents[place] = all_ones
        mantissas[place] *= rng.integers(2)
    signs = rng.integers(2, size=size) << exponent_bits
    bits = ((signs | exponents).astype("u8") << np.uint64(mantissa_bits)) | mantissas.astype("u8")
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


@st.composite
def awkward_arrays(draw):
    dtype = DTYPES[draw(st.sampled_from(list(DTYPES)))]
    all_ones = (1 << fields_of(dtype)[1]) - 1
    # The ends of the range, the middle, and where the kernels change their method.
    edges = [0, 1, all_ones - 1, *(all_ones // 2 + at for at in (0, -45, 45, 63, -63, -450, 450))]
    centre = draw(st.sampled_from(edges) | st.integers(0, all_ones))
    size = draw(st.integers(0, 200) | st.sampled_from([255, 256, 257, 1024, 4097]))
    spread, faults = draw(st.sampled_from([0, 2, 30, 2000])), draw(st.sampled_from([0, 0, 1, 9]))
    return random_array(dtype, size, centre, spread, faults, draw(st.integers(0, 1000)))


@st.composite
def views_of(draw, array):
    """Some of the array's elements: reshaped, sliced, reversed, transposed and broadcast."""
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    size = array.size // math.prod(shape)
    view = array[: size * math.prod(shape)].reshape(*shape, size)
    cuts = st.builds(
        slice, st.sampled_from([None, 1]), st.none(), st.sampled_from([1, 1, 2, -1, -3])
    )
    view = view[tuple(draw(cuts) for _ in view.shape)]
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    return np.broadcast_to(view, (draw(st.integers(1, 2)), *view.shape))
