# The public names. __init__.py reads this file, and loads each at first use.

from .api.declare import declare as declare, elementwise as elementwise, fuse as fuse
from .api.from_torch import from_torch as from_torch
from .api.gradient import grad as grad
from .api.op import Op as Op
from .api.pytorch import to_torch as to_torch
from .api.views import concatenate as concatenate, flip as flip, stack as stack
from .backends import get_backend as get_backend
from .backends.base import Backend as Backend
from .backends.cuda.inspection import Difference as Difference, Inspection as Inspection
from .backends.launch import Launch as Launch
from .batch.kernelbench import kernelbench as kernelbench
from .bench.profile import profile as profile
from .bench.suites.named import suite as suite
from .bench.sweep import sweep as sweep
from .bench.tune import tune as tune
from .bench.tuned import Tuned as Tuned
from .cases.case import Case as Case
from .cases.spelling import names as names, parse as parse
from .checks.check import check as check
from .checks.exhaustive import Survey as Survey, check_exhaustive as check_exhaustive
from .checks.outcome import Failure as Failure
from .checks.verdict import Verdict as Verdict
from .compiler.explain import Explanation as Explanation
from .engine.tuning import Tuning as Tuning
from .errors import (
    BackendError as BackendError,
    CompileError as CompileError,
    LaunchError as LaunchError,
    TraceError as TraceError,
    Unsupported as Unsupported,
)
from .impls.impl import Impl as Impl, Peer as Peer, dense_only as dense_only, impl as impl
from .layout import Layout as Layout
from .magic import load_ipython_extension as load_ipython_extension
from .numerics.bounds.rounding import rounded as rounded
from .numerics.ulp import assert_close as assert_close, ulp_distance as ulp_distance
from .ops.activations import gelu as gelu, sigmoid as sigmoid, silu as silu
from .ops.arithmetic import (
    abs as abs,
    add as add,
    divide as divide,
    multiply as multiply,
    negative as negative,
    power as power,
    subtract as subtract,
)
from .ops.bits import (
    bitwise_and as bitwise_and,
    bitwise_not as bitwise_not,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    left_shift as left_shift,
    right_shift as right_shift,
)
from .ops.comparisons import (
    equal as equal,
    greater as greater,
    greater_equal as greater_equal,
    isfinite as isfinite,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    not_equal as not_equal,
)
from .ops.extremes import clip as clip, maximum as maximum, minimum as minimum
from .ops.functions import (
    cos as cos,
    erf as erf,
    exp as exp,
    log as log,
    log1p as log1p,
    round as round,
    rsqrt as rsqrt,
    sin as sin,
    sqrt as sqrt,
    tanh as tanh,
)
from .ops.one_hot import one_hot as one_hot
from .ops.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    max as max,
    mean as mean,
    min as min,
    sum as sum,
)
from .ops.rows import (
    cross_entropy as cross_entropy,
    layer_norm as layer_norm,
    log_softmax as log_softmax,
    rms_norm as rms_norm,
    softmax as softmax,
)
from .ops.selection import (
    astype as astype,
    full_like as full_like,
    masked_fill as masked_fill,
    where as where,
)
from .raw.kernel import Kernel as Kernel
from .runs.compare import compare as compare
from .runs.comparison import Comparison as Comparison
from .runs.results import Profile as Profile, Run as Run, load as load
from .spec.precision import Precision as Precision
from .trace.nodes import Traced as Traced, positions as positions

__version__: str
