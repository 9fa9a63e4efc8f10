"""Fitting a case to an impl: the arguments that it gets, or the reason why it cannot take the case."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from labkit.cases.alignment import alignment, with_outs
from labkit.cases.case import IN_PLACE, Case, Tag
from labkit.impls.impl import Impl
from labkit.spec.call import Call, Params
from labkit.spec.contract import Contract
from labkit.spec.dimensions import names_of, open_names, plain_sizes


def arrange(
    impl: Impl, contract: Contract, operands: Sequence[Any], params: Params
) -> tuple[list[Any], dict[str, Any]]:
    """As the op's signature has them, but a parameter goes by name if the impl has no place for it."""
    needless = _needless_sizes(impl, contract)
    params = {name: value for name, value in params.items() if name not in needless}
    args, keywords = contract.signature.arrange(operands, params)
    names = contract.signature.positional[: len(args)]
    while args and names[len(args) - 1] in params and not _has_place(impl, names[: len(args)]):
        keywords[names[len(args) - 1]] = args[-1]
        args.pop()
    return args, keywords


def _needless_sizes(impl: Impl, contract: Contract) -> list[str]:
    """Parameters that it lacks, as it can tell them from the shapes or takes only one size."""
    only = [name for name, sizes in {**contract.sizes, **impl.sizes}.items() if len(sizes) == 1]
    lacking = [name for name in (*contract.parameters.sizes, *impl.sizes) if not _accepts(impl, name)]
    if not lacking:
        return []
    dims = [x.dims for x in contract.arrays]
    unknown = open_names(dims, [*only, *filter(partial(_accepts, impl), contract.parameters.sizes)])
    return [name for name in lacking if name in only or (name in names_of(dims) and name not in unknown)]


def _has_place(impl: Impl, names: Sequence[str]) -> bool:
    """For the last of these, given by position. It may go by another name there, such as `dim`."""
    own = list(impl.parameters.values())
    positional = [p.name for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) < len(names):
        return not own or any(p.kind == p.VAR_POSITIONAL for p in own)
    there = positional[len(names) - 1]
    return there == names[-1] or (there != "out" and names[-1] not in impl.parameters)


def fitted(impl: Impl, contract: Contract, case: Case) -> Case:
    """The same call, without the op's defaults that the impl lacks, and with those that it needs."""
    args, keywords = arrange(impl, contract, case.operands, case.params)
    required = [p.name for p in list(impl.parameters.values())[len(args) :] if p.default is p.empty]
    params = dict(case.params)
    for name, default in contract.signature.param_defaults.items():
        if name in required:
            params.setdefault(name, default)
        elif name in keywords and repr(keywords[name]) == repr(default) and not _accepts(impl, name):
            del params[name]
    return case if params.keys() == case.params.keys() else replace(case, params=params)


def scratch_inputs(impl: Impl, contract: Contract, call: Call) -> list[int]:
    """Which of the input arrays it may overwrite. A tuple's name stands for all its members."""
    lengths = contract.signature.lengths
    members = [f"{name}{i}" for name in impl.overwrites for i in range(lengths.get(name, 0))]
    return [i for i, x in enumerate(call.arrays) if x.name in (*impl.overwrites, *members)]


def reason_to_skip(impl: Impl, contract: Contract, case: Case, call: Call, asked: Collection[str]) -> str:
    """Why it cannot be given this case, or "". The user's own arguments, `asked`, always go."""
    for name in arrange(impl, contract, case.operands, fitted(impl, contract, case).params)[1]:
        if name not in asked and not _accepts(impl, name):
            return f"it takes no `{name}`"
    for name in case.params if case.has(Tag.GUESSED) else ():
        if name not in asked and not _plainly_takes(impl, contract, name, case.params[name]):
            return f"it takes no `{name}`"
    if case.out != "dense" and not impl.takes_out:
        return "it takes no `out`"
    for name, multiple in impl.multiples.items():
        if name not in call.sizes or call.sizes[name][0] % multiple:
            return f"it takes only multiples of {multiple} for {name}"
    sizes = {**contract.signature.param_defaults, **case.params, **plain_sizes(call.sizes)}
    for name, taken in impl.sizes.items():
        if sizes.get(name) not in taken:
            return f"it takes only {', '.join(map(str, taken))} for {name}"
    if impl.dense and not _is_dense(contract, case, call):
        return "it takes dense arrays only"
    if (
        impl.aligned > 1
        and alignment(with_outs(case, call) if impl.takes_out else case.arrays) < impl.aligned
    ):
        return f"it takes only arrays that are aligned to {impl.aligned} bytes"
    return ""


def _plainly_takes(impl: Impl, contract: Contract, name: str, value: Any) -> bool:
    """By that name, or in its place with its default. Another argument there may be a block size."""
    signature = contract.signature
    if name not in signature.defaults or repr(value) == repr(signature.defaults[name]):
        return True
    if name in impl.parameters or name in _needless_sizes(impl, contract):
        return True
    if name in arrange(impl, contract, contract.operands, {name: value})[1]:
        return _accepts(impl, name)
    own = list(impl.parameters.values())[: signature.positional.index(name) + 1]
    if any(p.kind == p.VAR_POSITIONAL for p in own):  # a wrapper that hands on all that it gets
        return _accepts(impl, name)
    return bool(own) and repr(own[-1].default) == repr(signature.defaults[name])


def _accepts(impl: Impl, name: str) -> bool:
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in impl.parameters.values())


def _is_dense(contract: Contract, case: Case, call: Call) -> bool:
    return (
        all((x.layout is None) == (x.role == "fill") for x in call.operands)
        and all(x.as_layout().is_dense for x in case.arrays)
        and case.out.startswith(("dense", "offset", IN_PLACE))
        and (not contract.broadcasts or bool(call.sizes) or len({x.shape for x in case.arrays}) == 1)
        and not case.has(Tag.MIXED_DTYPES)
    )
