"""Reads PyTorch's tensors and modules among the script's own variables."""

from __future__ import annotations

from typing import Any

import torch

from nanguard.backends.torch._protect.parameters import holds_floats
from nanguard.guard.side_state.variables import VariableReader

_MODULES_OWN = frozenset(vars(torch.nn.Module()))


class TorchReader(VariableReader):
    opaque = (*VariableReader.opaque, torch.Tensor, torch.optim.Optimizer)
    finite_test = "math.isfinite(loss.item())"

    def attributes(self, value: Any) -> dict[str, Any]:
        found = super().attributes(value)
        if issubclass(type(value), torch.nn.Module):
            found = {k: v for k, v in found.items() if k not in _MODULES_OWN}
            found.update(value.named_children())
        return found

    def array(self, value: Any) -> Any:
        return value if type(value) is torch.Tensor and holds_floats(value) else None

    def is_finite(self, value: Any) -> bool | None:
        if type(value) is torch.Tensor and value.dim() == 0 and value.is_floating_point():
            return None if value.is_meta else bool(value.isfinite())
        return super().is_finite(value)

    def is_computed(self, value: Any) -> bool:
        return value.grad_fn is not None

    def reset(self, name: str, value: Any) -> str:
        return f"set {name} = {name}.detach().nan_to_num(0, 0, 0)"


visible_variables = TorchReader().visible
