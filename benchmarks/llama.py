"""A two-layer Llama's training step, with its memory-bound layers from `lk.from_torch`: right, and how fast.

python benchmarks/llama.py
python benchmarks/llama.py --parts time --peers eager,liger
python benchmarks/llama.py --small --dtype float32 --parts layers errors model     # with no GPU
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from llama_model import EPS, PLAIN, SMALL, Layers, Llama, Sizes, make, rope, step, widened
from torch import Tensor

import labkit as lk
from labkit.text.table import Table, figure

PARTS = ("layers", "errors", "model", "time")
PEERS = ("eager", "torch.compile", "liger")
MOST_ERROR = 2  # times eager PyTorch's


def norm_with_a_constant_scale(x: Tensor, weight: Tensor) -> Tensor:
    """Only its gradient is wrong."""
    wide = widened(x)
    return weight * (wide * torch.rsqrt(wide.detach().pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def loss_without_the_last_class(logits: Tensor, target: Tensor) -> Tensor:
    wide = widened(logits)
    return wide[:, :-1].logsumexp(-1) - wide.gather(1, target[:, None])[:, 0]


def swiglu_with_a_steep_gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return gate * torch.sigmoid(1.05 * gate) * up


# A fault in each, which the checks must catch.
PLANTED = {
    "rms_norm": norm_with_a_constant_scale,
    "add_rms_norm": lambda x, residual, w: (norm_with_a_constant_scale(x + residual, w), x + residual),
    "rope": lambda q, k, cos, sin: rope(q, k, cos.roll(1, 0), sin.roll(1, 0)),
    "swiglu": swiglu_with_a_steep_gate,
    "cross_entropy": loss_without_the_last_class,
}


def liger_layers() -> Layers:
    """Its cross-entropy gives the mean, as the backward pass of each token's loss would be slower."""
    from liger_kernel import ops
    from liger_kernel.transformers import functional as liger

    def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        rotated = ops.LigerStridedRopeFunction.apply(q[None], k[None], cos[:, 0], sin[:, 0], q.shape[-1], 1)
        return [x.squeeze(0) for x in rotated]

    return {
        "rms_norm": partial(liger.liger_rms_norm, eps=EPS),
        "add_rms_norm": partial(liger.liger_fused_add_rms_norm, eps=EPS),
        "rope": rope,
        "swiglu": lambda x: ops.LigerFusedGateUpSiLUMulFunction.apply(x, False),
        "cross_entropy": liger.liger_cross_entropy,
    }


def declare(model: Llama, batch: Sequence[Tensor]) -> dict[str, lk.Op]:
    """Each layer's examples are the arguments of its first call."""
    ops = {}

    def declaring(name: str, *inputs: Tensor) -> Any:
        if name not in ops:
            ops[name] = lk.from_torch(PLAIN[name], *inputs)
        return PLAIN[name](*inputs)

    with torch.no_grad():
        model(*batch, {name: partial(declaring, name) for name in PLAIN})
    return ops


# The checks.


class Call:
    """Makes one call of a layer, and keeps all that goes in and out of both its passes."""

    def __init__(self, name: str, layer: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        # A view's gradient is what passes through it, and none of what other uses of the tensor add.
        self.name, self.inputs = name, [x.view_as(x) for x in inputs]
        returned = layer(*self.inputs)
        self.results = [x.view_as(x) for x in (returned if isinstance(returned, tuple) else [returned])]
        for x in (*self.inputs, *self.results):
            if x.requires_grad:
                x.retain_grad()


def recorded_calls(model: Llama, batch: Sequence[Tensor], layers: Layers) -> list[Call]:
    calls = []

    def recording(name: str, *inputs: Tensor) -> Any:
        calls.append(Call(name, layers[name], inputs))
        results = calls[-1].results
        return results if len(results) > 1 else results[0]

    model(*batch, {name: partial(recording, name) for name in layers}).mean().backward()
    model.zero_grad()
    return calls


def judged(op: lk.Op, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> lk.Verdict:
    """Of results that are there already, by the op's derived bound on those inputs."""

    def recorded(*args: Any) -> Any:
        copies = tuple(x.detach().clone() for x in results)
        return copies if len(copies) > 1 else copies[0]

    return lk.check(op, recorded, cases=lk.Case.of(*inputs))


def verdicts(op: lk.Op, call: Call, tokens: Tensor) -> Iterator[tuple[str, lk.Verdict]]:
    """A weight's gradient is a sum over all the tokens. The other results are judged at these."""
    named = dict(zip(op.definition.signature.input_names, call.inputs, strict=True))
    cotangents = [torch.zeros_like(x) if x.grad is None else x.grad for x in call.results]
    wrt = [name for name, x in named.items() if x.requires_grad and name != "weight"]

    def picked(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x if x is named.get("weight") else x.detach()[tokens] for x in tensors]

    yield "forward", judged(op, picked(call.inputs), picked(call.results))
    gradients = picked([named[name].grad for name in wrt])
    yield "backward", judged(lk.grad(op, wrt), picked([*cotangents, *call.inputs]), gradients)
    if "weight" not in named:
        return
    of_weight, arguments = lk.grad(op, "weight"), [*cotangents, *call.inputs]
    whole = judged(of_weight, arguments, [named["weight"].grad])
    if whole.inconclusive:  # the bound on a sum of rounded terms grows faster than the sum
        fewer = lk.check(of_weight, cases=lk.Case.of(*picked(arguments)))
        yield "weight (inconclusive over all the tokens), in a call on these alone", fewer
    else:
        yield "weight", whole


def shown(verdict: lk.Verdict) -> str:
    if not verdict.ok:
        return "FAILED" if verdict.failures else "INCONCLUSIVE"
    unjudged = sum(each.unjudged for each in verdict.outcomes)
    used = max(each.used for each in verdict.outcomes)
    kind = "statistical bound" if any(each.is_statistical for each in verdict.outcomes) else "bound"
    return f"passed, using {used:.0%} of the {kind}" + f"; {unjudged:,} not judged" * bool(unjudged)


def check_layers(model: Llama, batch: Sequence[Tensor], ops: Mapping[str, lk.Op], count: int) -> bool:
    total, is_ok = len(batch[0]), True
    tokens = torch.linspace(0, total - 1, min(count, total), device=batch[0].device).round().long()
    print(f"\nEach call in the step, by its derived bound, at {len(tokens):,} of {total:,} tokens:")
    for call in recorded_calls(model, batch, swapped(ops)):
        for part, verdict in verdicts(ops[call.name], call, tokens):
            print(f"  {call.name}, {part}: {shown(verdict) if verdict.ok else verdict}", flush=True)
            is_ok &= verdict.ok
    for name, call in {call.name: call for call in recorded_calls(model, batch, PLANTED)}.items():
        caught = next((part for part, verdict in verdicts(ops[name], call, tokens) if verdict.failures), "")
        print(f"  A fault planted in {name}: {f'caught, in the {caught} check' if caught else 'MISSED'}")
        is_ok &= bool(caught)
    return is_ok


def check_errors(model: Llama, batch: Sequence[Tensor], steps: Mapping[str, Callable[[], Any]]) -> bool:
    """No proof, but it covers every token and all that lies between the layers."""
    dtype = model.head.dtype
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    wanted = step(model.to(wider), [x.to(wider) if x.is_floating_point() else x for x in batch], PLAIN)
    model.to(dtype)
    losses, errors = {}, {}
    for name, run in {**steps, "planted": partial(step, model, batch, PLANTED)}.items():
        results = run()
        losses[name] = results[0].to(wider).mean().item()
        errors[name] = [
            ((x - y).norm() / y.norm()).item() if x.shape == y.shape else None
            for x, y in zip(results, wanted, strict=True)
        ]
    names = ["each token's loss", *dict(model.named_parameters())]
    rows = [[name, *(figure(own[i]) for own in errors.values())] for i, name in enumerate(names)]
    print(f"\nRelative error in the 2-norm, against a step in {wider}:")
    print(Table(["", *errors], rows).to_text())
    print(f"Loss: {wanted[0].mean():.6f}; " + ", ".join(f"{name} {x:.6f}" for name, x in losses.items()))
    # Unlike Python's, a tensor's max keeps a NaN.
    own, planted = (
        (torch.tensor(errors[x]) / torch.tensor(errors["eager"])).max() for x in ("labkit", "planted")
    )
    print(
        f"labkit's is at most {own:.2f} times eager's, and may be {MOST_ERROR}: {passed(own <= MOST_ERROR)}"
    )
    print(f"With the planted faults it is {planted:.2f}: {'caught' if planted > MOST_ERROR else 'MISSED'}")
    return bool(own <= MOST_ERROR < planted)


def passed(is_ok: Any) -> str:
    return "passed" if is_ok else "FAILED"


def check_model(model: Llama, batch: Sequence[Tensor], layers: Layers) -> bool:
    """By the bound that is derived through the whole model, which grows with its depth and its widths."""
    weights = dict(model.named_parameters())

    def losses(tokens: Tensor, target: Tensor, cos: Tensor, sin: Tensor, *values: Tensor) -> Tensor:
        given = dict(zip(weights, values, strict=True))
        return torch.func.functional_call(model, given, (tokens, target, cos, sin, PLAIN))

    inputs = [*batch, *weights.values()]
    op = lk.from_torch(losses, *inputs)
    backward = lk.grad(op, op.definition.signature.input_names[len(batch) :])
    print("\nThe whole model, by its derived bound:")
    found = {}
    for name, each in (("labkit", layers), ("planted", PLANTED)):
        loss, *gradients = step(model, batch, each)
        cotangent = torch.ones_like(loss) / len(loss)
        found[name] = judged(op, inputs, [loss]), judged(backward, [cotangent, *inputs], gradients)
        print(f"  {name}: the losses {shown(found[name][0])}; the gradients {shown(found[name][1])}")
    return all(x.ok for x in found["labkit"]) and all(x.failures for x in found["planted"])


def swapped(ops: Mapping[str, lk.Op]) -> Layers:
    return {name: lk.to_torch(op) for name, op in ops.items()}


# The times.


def print_times(steps: Mapping[str, Callable[[], Any]], rounds: int) -> None:
    on_gpu = lk.get_backend().name == "cuda"

    def milliseconds(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        (torch.cuda if on_gpu else torch.cpu).synchronize()
        return 1e3 * (time.perf_counter() - start)

    def gigabytes(run: Callable[[], Any]) -> float:
        """With the gradients, and without the weights. CuPy's pool holds at least its peak."""
        pool = lk.get_backend().xp.get_default_memory_pool()
        pool.free_all_blocks()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + pool.total_bytes()
        run()
        return (torch.cuda.max_memory_allocated() + pool.total_bytes() - before) / 1e9

    warm_up = 3
    turns = [{name: milliseconds(run) for name, run in steps.items()} for _ in range(warm_up + rounds)]
    times = {name: median(turn[name] for turn in turns[warm_up:]) for name in steps}
    rows = [
        [name, *map(figure, (times[name], times["eager"] / times[name], gigabytes(run) if on_gpu else None))]
        for name, run in steps.items()
    ]
    print(f"\n{Table(['step', 'ms', 'speed-up', 'peak memory, GB'], rows).to_text()}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["layers", "errors", "time"])
    parser.add_argument("--peers", type=lk.names, help=f"of {', '.join(PEERS)}; by default all, on a GPU")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--small", action="store_true", help=f"start from {SMALL}")
    parser.add_argument("--judged", type=int, default=128, help="tokens at which each layer is judged")
    parser.add_argument("--rounds", type=int, default=15)
    for name in Sizes._fields:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int)
    given = parser.parse_args(arguments)
    on_gpu = lk.get_backend().name == "cuda"
    peers = given.peers or (PEERS if on_gpu else ["eager"])
    if unknown := set(peers) - set(PEERS):
        parser.error(f"no peer is called {min(unknown)}. Choose from: {', '.join(PEERS)}")
    if "model" in given.parts and not given.small:
        parser.error("the bound of the whole model can be derived only with --small")
    chosen = {name: size for name in Sizes._fields if (size := getattr(given, name))}
    sizes = (SMALL if given.small else Sizes())._replace(**chosen)
    print(f"{lk.get_backend().describe()['device']}, {given.dtype}, {sizes}", flush=True)

    model, batch = make(sizes, getattr(torch, given.dtype), "cuda" if on_gpu else "cpu")
    ops = declare(model, batch)
    steps = {"eager": partial(step, model, batch, PLAIN), "labkit": partial(step, model, batch, swapped(ops))}
    if "torch.compile" in peers:
        compiled = torch.compile(model, fullgraph=True, dynamic=False)
        steps["torch.compile"] = partial(step, compiled, batch, PLAIN)
    if "liger" in peers:
        steps["liger"] = partial(step, model, batch, liger_layers())

    is_ok = True
    if "layers" in given.parts:
        is_ok &= check_layers(model, batch, ops, given.judged)
    if "errors" in given.parts:
        is_ok &= check_errors(model, batch, steps)
    if "model" in given.parts:
        is_ok &= check_model(model, batch, swapped(ops))
    if "time" in given.parts:
        print_times(steps, given.rounds)
    return not is_ok


if __name__ == "__main__":
    sys.exit(main())
