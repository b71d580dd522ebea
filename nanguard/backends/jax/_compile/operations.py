"""JAX's primitives by their neutral names."""

from __future__ import annotations

from nanguard.diagnosis import vocabulary

_SAME = (
    "add sub mul div pow neg square sqrt rsqrt exp exp2 expm1 log log1p acos asin acosh atanh "
    "atan2 tan sinh cosh lgamma digamma transpose gather cholesky"
)
_GROUPS = {
    "add": "add_any",
    "pow": "integer_pow",
    "mod": "rem",
    "erfinv": "erf_inv",
    "cast": "convert_element_type reduce_precision",
    "where": "select_n",
    "elementwise": "max min clamp abs sign floor ceil round tanh logistic sin cos atan asinh erf "
    "erfc cbrt nextafter real imag conj complex igamma igammac polygamma zeta bessel_i0e "
    "bessel_i1e regularized_incomplete_beta eq ne lt le gt ge and or xor not is_finite",
    "reshape": "reshape squeeze copy stop_gradient device_put sharding_constraint reshard pvary "
    "name stage nanguard_probe",
    "move": "broadcast_in_dim slice dynamic_slice dynamic_update_slice concatenate split pad rev "
    "tile stack unstack scatter scatter-add",
    "sum": "reduce_sum",
    "prod": "reduce_prod",
    "max": "reduce_max reduce_min",
    "matmul": "dot_general conv_general_dilated ragged_dot_general",
    "solve": "triangular_solve tridiagonal_solve custom_linear_solve",
    "decomposition": "svd eig eigh qr lu geqrf householder_product schur",
    "constant": "iota",
}
NEUTRAL = {name: name for name in _SAME.split()} | {
    primitive: op for op, primitives in _GROUPS.items() for primitive in primitives.split()
}
ELEMENTWISE = frozenset(name for name, op in NEUTRAL.items() if op in vocabulary.ELEMENTWISE)
COPIES = frozenset(name for name, op in NEUTRAL.items() if op == "reshape")
DEVICE_SUMS = frozenset({"psum", "psum_invariant"})
