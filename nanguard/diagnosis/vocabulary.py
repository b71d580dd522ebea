"""The neutral names of operations. A recorder maps its framework's names onto these.

The name says how an output element depends on the inputs, and which rule explains a fault.
Inputs come in the order of the mathematical notation: `div` is (numerator, denominator).
"""

from __future__ import annotations

# Inputs broadcast as in NumPy. "elementwise" is any other such operation.
ELEMENTWISE = frozenset(
    "add sub mul div pow mod neg square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p "
    "xlogy acos asin acosh atanh atan2 tan sinh cosh logit lgamma digamma erfinv cast "
    "where "  # any choice by a mask, masked_fill too; the inputs are the branches
    "add_n "  # the sum or average of a list; a list of scalars is a batch of samples
    "elementwise".split()
)
# These only move elements. "reshape" keeps their order, and so serves for copies and identities.
# "transpose" takes its permutation in `axes`. The rest should come with `remap`: "gather" for
# indexing by an array, "move" for slices, joins, padding, broadcasts and scatters.
MOVES = frozenset({"reshape", "transpose", "gather", "move"})
# These take the reduced `axes`; None stands for all, or unknown. "max" is also min.
REDUCTIONS = frozenset({"sum", "mean", "var", "std", "prod", "max", "norm", "logsumexp"})
SOFTMAXES = frozenset({"softmax", "log_softmax"})
OTHERS = frozenset(
    "matmul "  # any sum of products, convolutions too
    "attention normalize cross_entropy ctc "
    "cholesky solve logdet decomposition "  # solve is also inverse; decomposition is SVD, eig, QR
    "constant "  # makes values from nothing: full, random numbers
    "other".split()
)
ALL = ELEMENTWISE | MOVES | REDUCTIONS | SOFTMAXES | OTHERS
