"""Under `nanguard.install`: weights that are trained without a `torch.optim.Optimizer`.

Their update cannot be seen or withheld, so their gradients are judged where autograd makes them.
"""
