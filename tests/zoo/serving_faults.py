"""The faults of the serving ops, in the form of faults.py."""

from tests.zoo import serving_launchers as kernels
from tests.zoo.conditions import ROUNDING, faults_of, gave, gave_nan, only, ordinary, says, where, wrong_in


def near_one(c):
    """Every key has some weight, which outliers would take away."""
    return c.values == "near one along d"


SERVING_FAULTS = [
    *faults_of(
        kernels.paged_attention,
        "float16",
        LAST_TOKEN_DROPPED=where(near_one),
        HEADS_INTERLEAVED=where(near_one, lambda c: c.g == 1 or c.hk == 1),
        PAGES_NOT_RESCALED=where(near_one, lambda c: c.blocks == 1),
        TAIL_WEIGHTED_BY_ZERO=where(
            lambda c: c.values == "rare NaN along d in v_cache" and c.hk == 67,
            lambda c: not any(word in c.values for word in ("NaN", "masked", "assorted")),
            shows=gave_nan,
        ),
    ),
    *faults_of(
        kernels.cache_write,
        "bfloat16",
        PADDING_WRITTEN=where(
            lambda c: c.name == "misaligned", lambda c: c.n <= 2, shows=says("a race"), only_on="host"
        ),
        SLOT_ZERO_IS_PADDING=where(
            near_one, lambda c: c.n == 1, shows=lambda failure: failure.index[:2] == (0, 0)
        ),
        PAGE_OF_16=where(lambda c: c.page == 32 and not c.family, lambda c: c.page == 16),
        FIRST_1024_COLUMNS=where(lambda c: c.h * c.d > 1024 and not c.family, lambda c: c.h * c.d <= 1024),
    ),
    *faults_of(
        kernels.varlen_attention,
        "bfloat16",
        EMPTY_SEGMENT_ENDS_SEARCH=where(lambda c: c.b > 500, lambda c: c.b == 1),
        MASK_OFF_BY_ONE=where(near_one, lambda c: c.t == 1),
        SCALE_OF_64=where(lambda c: c.values == "tied along d" and c.d == 128, lambda c: c.d == 64),
    ),
    *faults_of(
        kernels.moe_routing,
        "float32",
        REPEATS_ON_TIE=where(
            lambda c: c.values == "constant along experts",
            lambda c: c.values == "near one along experts" and c.experts < 100,
            shows=wrong_in("ids"),
        ),
        BEST_FROM_ZERO=where(
            lambda c: c.values == "masked along experts",
            lambda c: c.values == "near one along experts",
            shows=gave(-1),
        ),
        EPSILON_IN_SUM=where(
            lambda c: c.values == "constant along experts" and c.experts == 1032,
            shows=wrong_in("weights"),
        ),
    ),
    *faults_of(
        kernels.merge_states,
        "float16",
        INF_MINUS_INF=where(
            lambda c: c.values.startswith("masked") and c.values.endswith("in all like lse_a"),
            lambda c: not c.values.endswith("in all like lse_a"),
            shows=gave_nan,
            hint=only("masked"),
        ),
        NO_MAX=where(lambda c: c.values == "large along h in lse_a", lambda c: c.values == "tied along d"),
        WEIGHTS_IN_HALF=where(ordinary, shows=wrong_in("o"), hint=ROUNDING),
    ),
    *faults_of(
        kernels.adamw,
        "float32",
        STEP_OFF_BY_ONE=where(
            lambda c: c.params.get("step", 1) > 1,
            lambda c: c.params.get("step", 1) == 1,
            shows=wrong_in("p"),
            hint="only where a parameter is not at its default",
        ),
        BETA_IN_HALF=where(lambda c: c.values == "zero along n in v", lambda c: "beta2" in c.params),
        EPSILON_INSIDE_ROOT=where(
            lambda c: "eps" in c.params, lambda c: c.values == "near one along n", shows=wrong_in("p")
        ),
    ),
]
