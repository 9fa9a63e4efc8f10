"""A PyTorch function as the reference of a call: on NumPy's arrays, or on values that carry a bound."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from labkit.api.from_torch.modules import on_stand_ins
from labkit.api.from_torch.roundings import RoundingsRun
from labkit.api.roundings import History
from labkit.dtypes import DType, as_dtype
from labkit.frameworks.aten import StandIn
from labkit.numerics.aten.bounded import BoundedRun
from labkit.numerics.aten.plain import PlainRun, device_of
from labkit.numerics.bounds.bounded import Bounded
from labkit.numerics.device import as_array
from labkit.spec.call import Params
from labkit.spec.signature import Signature


class Ran(NamedTuple):
    results: Sequence[StandIn]
    inputs: Sequence[StandIn]  # as the function has left them
    run: Any


@dataclass(frozen=True)
class TorchReference:
    function: Callable[..., Any]
    signature: Signature
    dtypes: Sequence[DType]  # of the inputs, which come widened
    mutated: Sequence[int] = ()
    forward: Callable[..., Any] | None = None  # of which the function is the backward pass

    def __call__(self, inputs: Sequence[Any], params: Params) -> tuple[Any, ...]:
        results, left, run = self.ran(
            [x.copy() if i in self.mutated else x for i, x in enumerate(inputs)], params
        )
        contents = [x.content for x in (*results, *(left[i] for i in self.mutated))]
        return tuple(x.cpu().numpy() for x in contents) if isinstance(run, PlainRun) else tuple(contents)

    def histories(self, inputs: Sequence[Any], params: Params) -> list[tuple[DType, History]]:
        """Of each output, with the dtype that PyTorch gives it. The function may write to `inputs`."""
        with warnings.catch_warnings(action="ignore"):
            results, left, run = self.ran(inputs, params, RoundingsRun)
        outputs = (*results, *(left[i] for i in self.mutated))
        return [(as_dtype(x.dtype), run.history(x)) for x in outputs]

    @torch.inference_mode(False)
    def ran(self, inputs: Sequence[Any], params: Params, plain: type[PlainRun] = PlainRun) -> Ran:
        device = device_of(*(x.value if isinstance(x, Bounded) else x for x in inputs))
        is_bounded = isinstance(inputs[0], Bounded)
        run: Any = BoundedRun(inputs[0].arithmetic, device) if is_bounded else plain(device)
        given = [
            run.input(x if isinstance(x, Bounded) else as_array(x), getattr(torch, dtype.name))
            for x, dtype in zip(inputs, self.dtypes, strict=True)
        ]
        with on_stand_ins(self.forward or self.function):
            result = run.run(self.function, *self.signature.arrange(given, params))
        results = [x for x in (result if isinstance(result, tuple | list) else [result]) if x is not None]
        if others := [x for x in results if not isinstance(x, torch.Tensor)]:
            raise TypeError(
                f"{self.signature.op_name}: the reference must return a tensor or a tuple of tensors, "
                f"but gives {type(others[0]).__name__}. Wrap it in a function that does."
            )
        return Ran(results, given, run)
