"""lk.kernelbench, on problems in KernelBench's format."""

import os
import pickle

import numpy as np
import pytest

import labkit as lk
from labkit.backends import get_backend
from labkit.checks.check import generate
from labkit.frameworks import flags
from labkit.harness import pickling
from labkit.harness.worker import Worker
from labkit.impls.peers import peer_for

torch = pytest.importorskip("torch")

RELU = "torch.relu(x)", "torch.rand(n, d)", "n, d = 8, 64"
LINEAR = {"arguments": "a, b", "made": "self.fc = nn.Linear(a, b)"}
SMALL = [lk.Case("float32[4x64]", values="signed")]
TF32 = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32"


def tf32():
    return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32


def dims(op):
    return {x.name: [dim.text for dim in x.dims] for x in op.definition.signature.inputs}


def failures(op, mine, cases=SMALL):
    return lk.check(op, mine, cases=cases, backend="host").failures


def test_plain_inputs_are_signed_though_the_problems_are_not(pair):
    assert not failures(*lk.kernelbench(*pair(*RELU)))
    assert failures(*lk.kernelbench(*pair(*RELU, new="x.clone()")))


def test_a_solution_that_overwrites_its_input_fails(pair):
    (failure,) = failures(*lk.kernelbench(*pair(*RELU, new="x.relu_()")))
    assert "changed its input `x`" in str(failure)


def test_sizes_follow_the_problems_variables(pair):
    """One variable ties its axes, equal values do not, and one that the constructor gets is fixed."""
    drawn, sizes = "torch.rand(n, n, c, m)", "n = m = 16; c = 24"
    op, _ = lk.kernelbench(*pair("x * 2", drawn, sizes, "c", arguments="c"))
    first, second, fixed, other = dims(op)["x"]
    assert first == second != other
    assert fixed == "24"
    assert first.isalpha()
    assert other.isalpha()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drawn", "holds"),
    [
        ("torch.triu(torch.rand(n, n))", lambda x: not np.tril(x, -1).any() and x.min() < 0),
        ("(lambda a: (a + a.T) / 2)(torch.rand(n, n))", lambda x: (x == x.T).all() and x.min() < 0),
        ("torch.randint(0, 2, (n, n)).float() * 2 - 1", lambda x: set(x.flat) == {-1, 1}),
        ("torch.rand(n, n).softmax(-1)", lambda x: np.allclose(x.sum(-1), 1)),
        ("torch.rand(n, n) + 1", lambda x: x.min() >= 1),
    ],
)
def test_structured_inputs_keep_their_structure(pair, drawn, holds):
    op, _ = lk.kernelbench(*pair("x * 2", drawn, "n = 1 << 16"))
    seen = []
    assert not failures(op, lambda x: seen.append(x.numpy().copy()) or x * 2, [lk.Case("float32[9x9]")])
    assert all(map(holds, seen))
    assert not np.array_equal(seen[0], seen[-1])


@pytest.mark.slow
def test_a_solution_that_relies_on_the_structure_passes(pair, backend):
    files = pair("x.sum(1)", "torch.triu(torch.rand(n, n))", "n = 40", new="x.triu().sum(1)")
    lk.check(*lk.kernelbench(*files), backend=backend.name).require()


def test_no_class_is_one_to_ignore(pair):
    drawn = "torch.rand(n, c), torch.randint(0, c, (n,))"
    op, _ = lk.kernelbench(*pair("nn.functional.cross_entropy(x, t)", drawn, "n, c = 8, 32", inputs="x, t"))
    x, t = op.definition.signature.inputs
    assert (t.domain, t.ignore) == (x.dims[1].text, None)


def test_huge_weights_take_no_memory_and_are_smaller_in_the_generated_cases(pair):
    made = "self.fc = nn.Linear(a, b); self.norm = nn.GroupNorm(g, b)"
    sizes = "n, a, b, g = 128, 32768, 16384, 1024"
    op, mine = lk.kernelbench(
        *pair("self.norm(self.fc(x))", "torch.rand(n, a)", sizes, "a, b, g", arguments="a, b, g", made=made)
    )
    assert [x.shape for x in op.definition.origin.examples[:2]] == [(128, 32768), (16384, 32768)]
    small = lk.Case("float32[3x512]; float32[256x512]; float32[256]; float32[256]; float32[256]")
    verdict = lk.check(op, mine, cases=[small], backend="host").require()
    assert "Model(512, 256, 16)" in str(op)
    assert "Model(512, 256, 16)" in str(verdict)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1024, 512])
def test_only_the_problems_own_shapes_get_the_real_construction(pair, width):
    new = f"self.fc(x) * (self.fc.in_features == {width})"
    op, mine = lk.kernelbench(
        *pair("self.fc(x)", "torch.rand(n, a)", "n, a = 4, 1024", "a, a", new=new, **LINEAR)
    )
    own, *others = generate(op, mine, None, None, 0)[0]
    assert {case.arrays[1].shape for case in others} == {(512, 512)}
    verdict = lk.check(op, mine, cases=[own, others[3]], backend="host")
    assert len(verdict.failures) == 1
    assert verdict.right_at_examples is (width == 1024)


def test_batch_norm_uses_the_batchs_statistics(pair):
    problem = "self.bn(x)", "torch.rand(n, d)", "n, d = 8, 64", "d"
    more = {"arguments": "d", "made": "self.bn = nn.BatchNorm1d(d)"}
    cases = [lk.Case("float32[16x64]; float32[64]; float32[64]", values="signed")]
    assert not failures(*lk.kernelbench(*pair(*problem, **more)), cases)
    assert failures(*lk.kernelbench(*pair(*problem, new="self.bn.eval()(x)", **more)), cases)


def test_dropout_is_refused(pair):
    with pytest.raises(lk.TraceError, match="dropout"):
        lk.kernelbench(*pair("self.drop(x)", *RELU[1:], made="self.drop = nn.Dropout()"))


def test_a_file_that_lacks_a_name(pair):
    problem, solution = pair(*RELU)
    with pytest.raises(ValueError, match=r"problem\.py defines no ModelNew"):
        lk.kernelbench(problem, problem)
    with pytest.raises(ValueError, match=r"solution\.py defines no get_inputs"):
        lk.kernelbench(solution, problem)


@pytest.mark.parametrize(
    ("made", "named"),
    [
        ("self.linear = nn.Linear(a, b)", r"lacks fc\.weight.*lacks linear\.weight"),
        ("self.fc = nn.Linear(b, a)", r"fc\.weight is \(8, 64\) in Model and \(64, 8\)"),
        ("self.fc = nn.Linear(a, b).half()", r"fc\.weight is torch.float32 in Model and torch.float16"),
    ],
)
def test_weights_that_do_not_match(pair, module_file, made, named):
    problem, _ = pair("self.fc(x)", "torch.rand(n, d)", "n, d = 8, 64", "d, 8", **LINEAR)
    with pytest.raises(ValueError, match=named):
        lk.kernelbench(problem, module_file("other.py", "ModelNew", "x", "a, b", made))


def test_files_with_a_byte_order_mark_and_crlf(pair):
    files = pair(*RELU)
    for file in files:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert not failures(*lk.kernelbench(*files))


def test_an_edit_is_noticed_though_size_and_date_are_the_same(pair):
    problem, solution = pair(*RELU)
    assert not failures(*lk.kernelbench(problem, solution))
    before = solution.stat()
    solution.write_text(solution.read_text().replace("relu", "tanh"))
    os.utime(solution, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert failures(*lk.kernelbench(problem, solution))


@pytest.mark.parametrize("patch", ["torch.relu = torch.abs", "torch.Tensor.relu = lambda x: x.abs()"])
def test_a_solution_cannot_change_the_reference_or_the_flags(pair, module_file, patch):
    problem, _ = pair("torch.relu(x) + x.relu()", *RELU[1:])
    rest = f"{patch}\ntorch.manual_seed(5)\n{TF32} = True"
    before = tf32(), torch.initial_seed()
    op, mine = lk.kernelbench(problem, module_file("s.py", "ModelNew", "x.abs() + x.clamp(min=0)", rest=rest))
    assert failures(op, mine)
    assert (tf32(), torch.initial_seed()) == before


@pytest.mark.parametrize("users", [False, True])
@pytest.mark.parametrize("files", [False, True])
def test_tf32_is_off_in_the_calls_alone_unless_the_solution_turns_it_on(pair, module_file, users, files):
    new = f"x.relu() * all(on == {files} for on in ({TF32.replace(' =', ',')}))"
    solution = module_file("s.py", "ModelNew", new, rest=f"{TF32} = True" * files)
    with flags.held({}):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = users
        op, mine = lk.kernelbench(pair(*RELU)[0], solution)
        assert not failures(op, mine)
        for name in ("torch", "torch.compile"):
            assert peer_for(name, op).isolated(get_backend("host"), tf32) == (False, False)
        assert tf32() == (users, users)


def test_a_precision_that_the_file_sets_is_judged(pair, module_file):
    problem, _ = pair("x @ x.T", *RELU[1:])
    rest = "torch.set_autocast_enabled('cpu', True)"
    assert failures(*lk.kernelbench(problem, module_file("s.py", "ModelNew", "(x @ x.T).float()", rest=rest)))
    assert not torch.is_autocast_enabled("cpu")


def test_a_result_that_is_kept_at_the_own_shapes_alone(pair):
    op, mine = lk.kernelbench(*pair(*RELU, new="vars(self).setdefault('kept', x.relu()).clone()"))
    own = generate(op, mine, None, None, 0)[0][0]
    assert lk.check(op, mine, cases=[own], backend="host").right_at_examples is False


def test_the_baseline_spends_no_time_on_the_problems_refusals(pair):
    op, _ = lk.kernelbench(*pair(*RELU))
    with pytest.raises(ValueError, match="empty"):
        op.definition.reference(torch.ones(0, 64))
    assert peer_for("torch", op)(np.ones((0, 64), np.float32)).shape == (0, 64)


def test_extensions_of_one_name_are_built_apart_and_past_a_stale_lock(pair, module_file):
    from labkit.batch.kernelbench.files import File

    problem, _ = pair(*RELU)
    rest = "BUILDS = os.environ['TORCH_EXTENSIONS_DIR']\nassert not os.path.exists(BUILDS + '/ext/lock')"
    first, second = (module_file(f"{name}.py", "ModelNew", "x", rest=rest) for name in "ab")
    before, folders = os.environ.get("TORCH_EXTENSIONS_DIR"), set()
    for solution in (first, second):
        with File.at(solution).building():
            folders.add(folder := os.environ["TORCH_EXTENSIONS_DIR"])
            os.mkdir(f"{folder}/ext")
            open(f"{folder}/ext/lock", "w").close()
        lk.kernelbench(problem, solution)
    assert len(folders) == 2
    assert os.environ.get("TORCH_EXTENSIONS_DIR") == before


@pytest.mark.slow
def test_they_go_to_a_worker_by_their_paths(pair):
    problem, solution = pair("self.fc(x)", "torch.rand(n, a)", "n, a = 4, 1024", "a, a", **LINEAR)
    op, mine = lk.kernelbench(problem, solution)
    sent, worker = pickling.dumps((op, mine)), Worker()
    assert len(sent) < 20_000
    try:
        rows = worker.call(
            lambda: lk.sweep(op, mine, peers="torch", backend="host", rounds=1).rows, timeout=120
        )
    finally:
        worker.stop()
    assert [(row["impl"], row["status"]) for row in rows[:2]] == [("ModelNew", "ok"), ("torch", "ok")]
    assert rows[0]["shape"].startswith("4x1024")
    assert pickle.loads(sent)[0].name == op.name


TRITON = """
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(x, out, n):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)

    def doubled(x):
        out = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel())
        return out
    """
# It launches on the default stream, after a call of PyTorch's.
INLINE = """
    from torch.utils.cpp_extension import load_inline

    SOURCE = '''
    __global__ void kernel(const float* x, float* out, long n) {
        long i = blockIdx.x * 256L + threadIdx.x;
        if (i < n) out[i] = x[i] * 2;
    }
    torch::Tensor doubled(torch::Tensor x) {
        auto out = torch::empty_like(x);
        kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), out.data_ptr<float>(), x.numel());
        return out;
    }'''
    DECLARED = "torch::Tensor doubled(torch::Tensor x);"
    doubled = load_inline("ext", DECLARED, SOURCE, functions="doubled").doubled
    """


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("source", [TRITON, INLINE], ids=["triton", "load_inline"])
def test_kernels_are_checked_and_timed(pair, module_file, source, cuda):
    pytest.importorskip("triton")
    problem, _ = pair("x.abs() * 2", "torch.rand(n, d)", "n, d = 4096, 4096")
    op, mine = lk.kernelbench(problem, module_file("s.py", "ModelNew", "doubled(x.abs())", rest=source))
    assert lk.check(op, mine).require().right_at_examples
    assert [row["status"] for row in lk.sweep(op, mine, rounds=3).rows[:3]] == ["ok"] * 3


def test_the_verdict_says_that_the_constructor_was_not_varied(pair):
    files = pair("x * self.by", *RELU[1:], "2.5", new="x * 2.5", arguments="by", made="self.by = by")
    for op_and_impl, is_said in ((lk.kernelbench(*files), True), (lk.kernelbench(*pair(*RELU)), False)):
        verdict = lk.check(*op_and_impl, cases=SMALL, backend="host").require()
        assert any("Model(" in note for note in verdict.untried) is is_said


def test_a_row_of_minus_infinity_is_judged_unless_the_values_rule_it_out(pair):
    textbook = "x.amax(1) + (x - x.amax(1, True)).exp().sum(1).log()"
    files = pair("x.logsumexp(1)", *RELU[1:], new=textbook)
    masked = [lk.Case("float32[67x5]", values="masked along n")]
    (failure,) = failures(*lk.kernelbench(*files), masked)
    assert np.isnan(failure.got)
    assert failure.wanted == -np.inf
    verdict = lk.check(*lk.kernelbench(*files, values={"x": "finite"}), cases=masked, backend="host")
    assert any("`x`" in note for note in verdict.require().untried)


TRIANGULAR = "x * 2", "torch.triu(torch.rand(n, n))", "n = 32"


@pytest.mark.parametrize(("constraint", "is_signed"), [("finite", True), ("nonnegative", False)])
def test_a_constraint_keeps_the_structure(pair, constraint, is_signed):
    files, seen = pair(*TRIANGULAR), []
    for values in ({"x": constraint}, None):
        op, _ = lk.kernelbench(*files, values=values)
        assert not failures(op, lambda x: seen.append(x.numpy().copy()) or x * 2, [lk.Case("float32[9x9]")])
        assert not np.tril(seen[-1], -1).any()
        assert (seen[-1].min() < 0) == (is_signed or not values)


@pytest.mark.parametrize(
    ("drawn", "constraint", "cause"),
    [
        (TRIANGULAR[1], "positive", "`x` cannot be positive.*value 0"),
        ("torch.triu(torch.randn(n, n))", "nonnegative", "`x` cannot be nonnegative"),
        ("torch.full((n, n), -torch.inf).triu(1)", "finite", "`x` cannot be finite.*-inf"),
        (TRIANGULAR[1], lambda rng, shape: rng.random(shape), "a function in `values` would discard"),
        (TRIANGULAR[1], "finit", "Did you mean 'finite'"),
    ],
)
def test_a_constraint_that_the_structure_breaks_is_refused(pair, drawn, constraint, cause):
    with pytest.raises(ValueError, match=cause):
        lk.kernelbench(*pair("x * 2", drawn, "n = 32"), values={"x": constraint})


@pytest.mark.parametrize("values", ["finite", "", ["x"]])
def test_values_must_name_their_inputs(pair, values):
    with pytest.raises(TypeError, match="maps inputs to constraints"):
        lk.kernelbench(*pair(*RELU), values=values)


@pytest.mark.parametrize(
    ("arguments", "by"), [("by=2.5", "by"), ("*, by=2.5", "by"), ("**options", "options.get('by', 2.5)")]
)
def test_a_default_of_the_constructor_is_untried(pair, arguments, by):
    files = pair("x * self.by", *RELU[1:], new="x * 2.5", arguments=arguments, made=f"self.by = {by}")
    verdict = lk.check(*lk.kernelbench(*files), cases=SMALL, backend="host").require()
    assert any("but Model()" in note for note in verdict.untried)


def test_a_constraint_leaves_a_modules_mask_as_it_is(pair):
    made = "self.register_buffer('mask', torch.ones(64, 64).tril())"
    files = pair("x @ self.mask", *RELU[1:], new="x @ self.mask.tril()", made=made)
    cases = [lk.Case("float32[4x64]; float32[64x64]", values="signed")]
    assert not failures(*lk.kernelbench(*files, values={"mask": "finite"}), cases)
    with pytest.raises(ValueError, match="`mask` cannot be positive"):
        lk.kernelbench(*files, values={"mask": "positive"})
