"""All the cases of one `check`: each kind in the table, for each of its dtypes."""

from collections.abc import Sequence
from dataclasses import replace

from labkit.api.op import Op
from labkit.cases.alignment import aligned_to
from labkit.cases.budget import within_budget
from labkit.cases.builder import Builder, Needs
from labkit.cases.case import Case, Tag
from labkit.cases.kinds import KINDS
from labkit.dtypes import DType
from labkit.spec.call import Params


def generate_cases(
    op: Op,
    params: Params,
    entries: Sequence[Sequence[DType]],
    seed: int,
    needs: Needs,
    without: Tag,
) -> list[Case]:
    """Each of `entries` is one dtype, or one for each array. Kinds with a tag in `without` are skipped."""
    cases: dict[str, Case] = {}
    mixes = [entry[0] for entry in entries if len(entry) == 1]
    for dtypes in entries:
        builder = Builder(op, params, dtypes, mixes, seed, needs)
        only_mutates = all(x.mutated for x in op.contract(params).outputs)
        own: dict[str, Case] = {}
        for kind, make in KINDS:
            made = () if kind.tags & without else make(builder)
            for case in builder.along_each_axis(made) if Tag.EACH_AXIS in kind.tags else made:
                if only_mutates:  # it has no `out` to lay out
                    case = replace(case, out="dense")
                case = replace(aligned_to(builder.whole(case), needs.aligned), name=kind.name, kind=kind)
                own.setdefault(case.key, case)
        for case in within_budget(builder, list(own.values())):
            cases.setdefault(case.key, case)
    if Tag.IN_PLACE not in without and not any(case.has(Tag.IN_PLACE) for case in cases.values()):
        raise ValueError(f"in_place cannot be tried: no output of {op.name} has an input's dtype and shape.")
    return sorted(cases.values(), key=lambda case: case.has(Tag.MIXED_DTYPES))
