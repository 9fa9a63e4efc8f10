"""Cases, checks and sweeps follow what an op declares, and guess nothing from its names."""

import numpy as np
import pytest

import labkit as lk
from labkit.cases.calls import infer
from labkit.cases.parameter_values import other_values


def sweep(backend, *args, **keywords):
    return lk.sweep(*args, backend=backend.name, rounds=1, **keywords)


def gather(table, ids):
    return table[ids]


def embedding(index):
    return lk.declare("embedding", inputs=f"table[rows, d] ids[n]:{index}", reference=gather)


either_spelling = pytest.mark.parametrize("index", ["index", "index(rows)"])


@either_spelling
def test_a_gather_is_swept_over_all_its_rows_and_counts_those_that_it_reads(backend, index):
    seen = []

    def impl(table, ids):
        seen.append(ids)
        return table.take(ids, axis=0)

    (row,) = sweep(backend, embedding(index), impl, shapes="50000x64; 4096").rows
    ids = backend.download(seen[0])
    assert (ids.min(), ids.max(), len(set(ids))) == (0, 49_999, 4096)
    assert (row["status"], row["bytes"]) == ("ok", 2 * 4096 * 64 * 4 + 4096 * 8)


@either_spelling
@pytest.mark.slow
def test_a_gather_gets_a_row_for_each_dtype_and_must_reach_the_last_row(index):
    verdict = lk.check(embedding(index), gather, dtypes="f16, f32", backend="host").require()
    assert list(verdict.budgets) == ["float16", "float32"]
    for wrong in (lambda t, ids: t[ids % 256], lambda t, ids: t[np.minimum(ids, len(t) - 2)]):
        assert not lk.check(embedding(index), wrong, dtypes="f32", backend="host")


def picked(x, at):
    return x[np.arange(len(x)), at]


@pytest.mark.parametrize(
    ("reference", "read"),
    [(picked, 100), (lambda x, at: np.log(np.exp(x).sum(-1)) - picked(x, at), 100 * 3000)],
)
def test_an_array_counts_whole_unless_it_is_only_gathered_from(reference, read):
    op = lk.declare("loss", inputs="x[rows, classes] at[rows]:index", reference=reference)
    call = infer(op, lk.Case("float32[100x3000]; int64[100]"))
    assert (call.operands[1].domain, call.nbytes) == ((3000, True), 4 * read + 800 + 400)


LEVELS = np.arange(16.0)
TABLE = "t[rows, d] i[n]:index"


@pytest.mark.parametrize(
    ("inputs", "reference", "case", "domain", "read"),
    [
        (TABLE, lambda t, i: np.take(t, i, 0, mode="clip"), "[5000x64]; i64[512]", (5000, False), 512 * 64),
        (TABLE, lambda t, i: t[i % len(t)], "[5000x64]; i64[512]", (5000, False), 512 * 64),
        (
            TABLE,
            lambda t, i, heads=8: t[i].reshape(len(i), heads, -1),
            "[5000x64]; i64[9]",
            (5000, True),
            9 * 64,
        ),
        (TABLE, lambda t, i: t.ravel()[i], "[200x300]; i64[512]", (60_000, True), 512),
        (TABLE, lambda t, i: t[i] + t[i + 1], "[5000x64]; i64[9]", (4999, True), 9 * 64),
        (TABLE, lambda t, i, block=64: t.sum() * LEVELS[i], "[50x6]; i64[9]", (16, True), 300),
        (
            TABLE,
            lambda t, i, k=4, by=1000: t.sum() * (i[:, None] == np.arange(k)),
            "[5x6]; i64[9]",
            (4, False),
            30,
        ),
        ("t[n, 4] i[n]:index", picked, "[900x4]; i64[900]", (4, True), 900),
        ("t[r, c] i[n, 2]:index", lambda t, i: t[i[:, 0], i[:, 1]], "[2000x500]; i64[9x2]", (500, True), 18),
        ("t[n] i[n]:index", gather, "[900]; i64[900]", (900, True), 900),
        ("t i:index", gather, "[900x8]; i64[30]", (900, True), 240),
    ],
)
def test_the_reference_shows_an_indexs_domain_and_what_is_read(inputs, reference, case, domain, read):
    table, index = infer(lk.declare("op", inputs=inputs, reference=reference), lk.Case(f"f32{case}")).operands
    assert (index.domain, round(table.share_read * table.layout.size)) == (domain, read)


def test_a_scatters_indices_collide(host):
    op = lk.declare(
        "count", inputs="i[n]:index(bins)", reference=lambda i, bins=512: np.bincount(i, None, bins)
    )

    def racy(i):
        counts = np.zeros(512, "int64")
        counts[i] += 1
        return counts

    assert sweep(host, op, racy, shapes=512).rows[0]["status"] == "wrong"


@pytest.mark.parametrize(
    ("chain", "wrong"),
    [
        (lambda i, *, depth=10: lk.one_hot(i, depth), lambda i, depth=10: lk.one_hot(i, 10)),
        (lambda i, *, axis=-1: lk.one_hot(i, 10, axis=axis), lambda i, axis=-1: lk.one_hot(i, 10)),
        (lambda x, y, *, axis=None: lk.add(x, y, axis=axis), lambda x, y, axis=None: x + y),
    ],
)
def test_a_parameter_that_is_handed_on_to_a_built_in_is_varied(chain, wrong):
    assert lk.check(lk.fuse(chain), wrong, dtypes="int64", backend="host").failures


def test_a_parameter_may_bound_an_index():
    op = lk.declare(
        "count", inputs="ids[n]:index(bins)", reference=lambda ids, bins: np.eye(bins)[ids].sum(0)
    )
    assert infer(op, lk.Case("int64[9]", {"bins": 700})).operands[0].domain == (700, True)


def test_a_chains_index_is_drawn_over_the_depth_of_its_one_hot():
    op = lk.fuse(lambda labels: lk.one_hot(labels - 1, 700) * 0.5)
    call = infer(op, lk.Case("int64[9]"))
    assert (call.operands[0].role, call.operands[0].domain) == ("index", (700, False))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [("x[rows] i[n]:index(row)", "Did you mean 'rows'"), ("x[rows]:value(rows)", "Only an index")],
)
def test_a_bad_domain_is_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        lk.declare("bad", inputs=inputs, reference=gather)
    with pytest.raises(ValueError, match="Unknown dimension of fused"):
        lk.fuse(lambda i, *, n: i + n, inputs="i:index(n)")


@pytest.mark.parametrize("kind", ["declared", "fused"])
@pytest.mark.parametrize(
    ("name", "default"), [("depth", 0.5), ("depth", 3), ("axis", 2.5), ("dtype", "fast")]
)
def test_a_users_parameter_goes_by_its_default_whatever_its_name(host, kind, name, default):
    seen = set()
    function = eval(f"lambda x, *, {name}={default!r}: seen.add({name}) or -x", {"seen": seen})
    op = lk.fuse(function) if kind == "fused" else lk.declare("op", inputs="x[n]", reference=function)
    assert sweep(host, op, function, shapes=8).ok
    assert seen == {default}
    lk.check(op, lk.dense_only(function), dtypes="f32", backend="host").require()
    assert seen == {default, *other_values(default)}


def test_a_depth_with_no_default_takes_one_hots_sample(host):
    op = lk.fuse(lambda labels, *, depth: lk.one_hot(labels, depth))
    assert [(row["params"], row["status"]) for row in sweep(host, op, shapes=8).rows] == [("depth=10", "ok")]


def test_a_whole_float_in_a_table_is_an_integer_only_for_a_count(host, tmp_path):
    (table := tmp_path / "cases.csv").write_text("shape,depth\n8,2.0\n")
    scaled = lk.fuse(lambda x, *, depth=0.5: x * depth, name="scaled")
    run = sweep(host, [lk.one_hot, scaled], cases=table, peers=[])
    assert [row["params"] for row in run.rows] == ["depth=2 dtype=float32", "depth=2.0"]


@pytest.mark.parametrize("order", [1, -1])
def test_each_impl_of_a_sweep_is_called_as_it_would_be_alone(host, order):
    impls = [
        ("without", lambda indices, depth: np.eye(depth, dtype="float32")[indices]),
        ("requires", lambda indices, depth, dtype: np.eye(depth, dtype=dtype)[indices]),
    ]
    run = sweep(host, lk.one_hot, dict(impls[::order]), shapes=8)
    assert [row["status"] for row in run.rows] == ["ok", "ok"]


def test_cases_that_differ_only_in_seed_or_name_get_a_row_each(host, tmp_path):
    details = [{}, {"seed": 1}, {"name": "again"}, {"seed": 1, "name": "again"}, {"seed": 1}]
    run = sweep(
        host, lk.abs, {"a": np.abs, "b": np.fabs}, cases=[lk.Case("f32[8]", **each) for each in details]
    )
    assert [row["name"] for row in run.rows[::2]] == ["", "", "again", "again"]
    assert run.rows[-1]["case"] == "abs float32[8] (again, seed 1)"
    assert len(lk.compare(lk.load(run.save(tmp_path)), "a", "b").df) == 4


@pytest.mark.parametrize(
    ("function", "roles"),
    [
        (lambda x, hide: lk.masked_fill(x, hide[:, :, None], 0), "value mask"),
        (lambda x, a, b, v: lk.masked_fill(x, a & ~b, 2 * v), "value mask mask fill"),
        (lambda x, at, n: x[..., None] * lk.one_hot(at + 1, n), "value index fill"),
        (lambda a, b, c, d, e, f, m: lk.where(m, a + b + c, d * e * f), "value " * 6 + "mask"),
    ],
)
def test_a_chains_roles_are_those_that_its_steps_ask_for(function, roles):
    assert [x.role for x in lk.fuse(function).contract({}).operands] == roles.split()


def test_a_chain_that_gives_its_mask_an_axis_is_checked_with_a_mask_of_lower_rank(backend):
    op = lk.fuse(lambda x, hide: lk.masked_fill(x, hide[:, :, None], 0))
    verdict = lk.check(op, dtypes="f16", backend=backend.name).require()
    assert "float16[2x67x128]; bool[2x67]" in [each.case.text for each in verdict.outcomes if each.passed]
