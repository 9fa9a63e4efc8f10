"""The faults: for each, the cases that must fail, those that must pass, and what the verdict must say."""

import re

from tests.zoo import launchers as kernels
from tests.zoo.conditions import (
    LONG,
    RACE,
    ROUNDING,
    STRIDES,
    UNWRITTEN,
    all_but,
    faults_of,
    gave,
    gave_nan,
    gave_too_little,
    gave_too_much,
    has,
    only,
    ordinary,
    rows_that_are,
    says,
    where,
    wrong_in,
)
from tests.zoo.serving_faults import SERVING_FAULTS

# Races, undefined values and faults that would cost the CUDA context stay on the host.
FAULTS = [
    *faults_of(
        kernels.softmax,
        "float16",
        MAX_FROM_ZERO=where(
            rows_that_are("far below zero"),
            lambda c: c.family in ("near one", "offset", "tied"),
            shows=gave_nan,
        ),
        MAX_FROM_MASK_VALUE=where(
            rows_that_are("far below zero"),
            all_but("far below zero", "far constant", "large"),
            shows=lambda failure: gave_nan(failure) and failure.index[0] == 2,  # the row near -30,000
            hint="far below zero",
        ),
        NO_MAX=where(
            rows_that_are("offset"),
            lambda c: c.family in ("near one", "tiny"),
            shows=lambda failure: gave_nan(failure) or failure.got == 0,  # a term overflows, or the sum
        ),
        HALF_ACCUMULATOR=where(
            lambda c: c.family == "near one" and c.d > 50_000,
            lambda c: c.d == 1,
            shows=lambda failure: 0 < failure.got < 2 * failure.wanted,
        ),
        FIRST_8192_COLUMNS=where(lambda c: c.d > 8192, lambda c: c.d <= 8192, hint=LONG),
        OFFSET_IN_32_BITS=where(
            lambda c: (c.rows - 1) * c.d >= 2**32,
            lambda c: c.rows * c.d < 2**32,
            hint="an index is too narrow",
            only_on="cuda",
            huge=True,
        ),
        SHARED_REUSED=where(
            lambda c: c.d > 32 and not c.family,  # so that the second warp has a column
            lambda c: c.d == 1,
            dtype="float32",
            hint=RACE,
            only_on="host",
        ),
        SHARED_UNWRITTEN=where(ordinary, shows=gave_nan, only_on="host"),  # the poison
    ),
    *faults_of(
        kernels.online_softmax,
        "float32",
        INF_MINUS_INF=where(rows_that_are("masked"), all_but("masked"), shows=gave_nan, hint=only("masked")),
        LANES_NOT_RESCALED=where(
            rows_that_are("near one", 67), rows_that_are("constant"), shows=gave_too_little
        ),
        CHUNKS_NOT_RESCALED=where(
            lambda c: c.d > 65_536 and c.family == "spike last",
            lambda c: c.d <= 65_536,
            shows=gave_too_little,
            hint=LONG,
        ),
        NAN_SKIPPED=where(rows_that_are("NaN"), all_but("NaN"), hint="only results that involve NaN"),
        ROWS_ON_GRID_Y=where(
            lambda c: c.rows > 65_535, lambda c: c.rows <= 65_535, shows=has("LaunchError"), hint=LONG
        ),
    ),
    *faults_of(
        kernels.rms_norm,
        "float16",
        SQUARES_IN_HALF=where(rows_that_are("large"), rows_that_are("tied"), shows=gave(0)),
        NO_EPSILON=where(rows_that_are("zero"), rows_that_are("large"), shows=gave_nan),
        EPSILON_OUTSIDE_ROOT=where(rows_that_are("tiny"), rows_that_are("large"), shows=gave_too_much),
        OTHER_EPSILON=where(rows_that_are("tiny"), rows_that_are("large"), shows=gave_too_much),
        ROUNDS_BEFORE_WEIGHT=where(ordinary, shows=has("rounding"), hint="lk.rounded"),
        SUM_NOT_BROADCAST=where(
            ordinary,
            lambda c: c.d == 1,
            shows=lambda failure: gave_nan(failure) and failure.index == (0, 1),  # the second thread's
            only_on="host",
        ),
    ),
    *faults_of(
        kernels.add_rms_norm,
        "bfloat16",
        RESIDUAL_NOT_STORED=where(ordinary, shows=wrong_in("residual")),
        SUM_STORED_IN_X=where(ordinary, shows=says("changed its input `x`")),
        ADDS_TWICE=where(ordinary, shows=wrong_in("y")),
    ),
    *faults_of(
        kernels.layer_norm,
        "float16",
        MEAN_OF_SQUARES=where(rows_that_are("nearly constant", 67), rows_that_are("cancelling", 67)),
        UNBIASED_VARIANCE=where(
            lambda c: c.d == 1 and not c.family, rows_that_are("constant"), shows=gave_nan
        ),
        PADDING_IN_VARIANCE=where(lambda c: c.family == "near one" and c.d % 32, lambda c: c.d % 32 == 0),
        SAVES_STD=where(ordinary, shows=wrong_in("rstd")),
        SAVES_NARROW_MEAN=where(ordinary, lambda c: c.d == 1, shows=wrong_in("mean"), hint=ROUNDING),
    ),
    *faults_of(
        kernels.layer_norm_backward,
        "float32",
        NOT_ZEROED=where(ordinary, shows=lambda failure: re.match("in dw, .* not zeroed", failure.what)),
        NO_MEAN_TERM=where(ordinary, shows=wrong_in("dx")),
        WEIGHT_IN_DW=where(ordinary, lambda c: c.d == 1, shows=wrong_in("dw")),
        DB_OF_FIRST_BLOCK=where(ordinary, lambda c: c.rows <= 4, shows=wrong_in("db")),
    ),
    *faults_of(
        kernels.cross_entropy,
        "float32",
        TARGET_IN_8_BITS=where(lambda c: c.classes > 256 and not c.family, lambda c: c.classes <= 256),
        TARGET_IN_16_BITS=where(
            lambda c: c.classes in (65_539, 131_075), lambda c: c.classes <= 65_536, hint=LONG
        ),
        NO_IGNORE_INDEX=where(ordinary, lambda c: c.rows <= 2, shows=lambda failure: failure.wanted == 0),
        IGNORED_UNWRITTEN=where(
            ordinary, lambda c: c.rows <= 2, shows=lambda failure: failure.wanted == 0, hint=UNWRITTEN
        ),
        LOG_OF_SOFTMAX=where(
            lambda c: c.name == "tiles",
            lambda c: c.family in ("near one", "tied"),
            shows=lambda failure: failure.wanted > 87,  # where exp leaves the normal numbers
        ),
    ),
    *faults_of(
        kernels.argmax,
        "float32",
        STEPS_OVER_NAN=where(rows_that_are("NaN"), all_but("NaN"), hint=only("NaN")),
        TIES_BY_LANE=where(
            rows_that_are("tied", 1032),
            lambda c: not c.family,
            shows=gave_too_much,
            hint="tied",
        ),
        BEST_FROM_ZERO=where(
            rows_that_are("far below zero", 67), lambda c: c.family == "near one", shows=gave(0)
        ),
        INDEX_IN_16_BITS=where(
            lambda c: c.d > 65_536 and c.family == "spike last",
            lambda c: c.d <= 65_536,
            shows=lambda failure: failure.got == failure.wanted % 65_536,
            hint=LONG,
        ),
        COMPARES_IN_HALF=where(
            rows_that_are("far below zero", 67), rows_that_are("tied"), shows=gave_too_little
        ),
    ),
    *faults_of(
        kernels.quantise,
        "float16",
        TRUNCATES=where(
            ordinary,
            shows=lambda failure: wrong_in("q")(failure) and abs(failure.wanted) - abs(failure.got) == 1,
        ),
        MAX_WITHOUT_ABS=where(rows_that_are("far below zero"), lambda c: c.family == "near one"),
        NO_LEAST_SCALE=where(
            rows_that_are("zero"),
            all_but("zero", "all zero", "tied", "tiny", "lone", "lone last"),
            hint="zero",
        ),
        SCALE_IN_HALF=where(rows_that_are("tiny", 67), shows=wrong_in("q")),
    ),
    *faults_of(
        kernels.integer_sum,
        "int64",
        INT32_ACCUMULATOR=where(
            lambda c: c.values == "whole range" and c.d > 60,
            lambda c: c.values == "signed",
            shows=lambda failure: failure.got == failure.wanted.astype("int32"),
        ),
        THROUGH_DOUBLE=where(
            lambda c: c.values == "whole range" and c.d > 60,
            lambda c: not any(each in c.values for each in ("whole range", "lone", "greatest", "least")),
            shows=lambda failure: failure.ulp < 2**20,
        ),
        NO_SIGN_EXTENSION=where(
            rows_that_are("far below zero"),
            shows=lambda failure: (int(failure.got) - int(failure.wanted)) % 2**32 == 0,
            dtype="int32",
        ),
    ),
    *faults_of(
        kernels.axis_sum,
        "bfloat16",
        AXIS_IGNORED=where(
            lambda c: c.axis in (0, -2), lambda c: c.axis not in (0, -2), hint="the axis: is it ignored?"
        ),
        HALF_ACCUMULATOR=where(lambda c: c.name in ("tiles", "large"), lambda c: c.family == "tied"),
        SHUFFLES_FROM_8=where(
            lambda c: c.d > 16 and c.family == "near one",
            lambda c: c.d <= 16 and c.axis not in (0, -2),
            shows=gave_too_little,
        ),
    ),
    *faults_of(
        kernels.gather,
        "float32",
        OUT_STRIDES_IGNORED=where(
            lambda c: c.out in ("transposed", "strided", "cropped"),
            lambda c: c.out == "dense",
            hint=STRIDES,
        ),
        PITCH_IGNORED=where(
            lambda c: c.layouts[0] == "cropped", lambda c: c.layouts[0] != "cropped", hint=STRIDES
        ),
        ID_IN_16_BITS=where(lambda c: c.rows == 65_539, lambda c: c.rows <= 65_536, hint=LONG),
        ID_ZERO_IS_PADDING=where(ordinary, shows=gave(0)),
    ),
    *faults_of(
        kernels.silu_and_mul,
        "float32",
        ALIGNED_TO_8=where(
            lambda c: "offset:2" in (*c.layouts, c.out),
            lambda c: c.name == "misaligned" and c.d % 4 == 0 and "offset:2" not in (*c.layouts, c.out),
            shows=says("misaligned address"),
            hint="only when misaligned",
            only_on="host",
        ),
        UP_NOT_TESTED=where(
            lambda c: c.name == "dense" and c.d > 4 and c.d % 4,
            lambda c: c.d % 4 == 0 and not c.family,
            shows=says("misaligned address"),
            only_on="host",
        ),
        TAIL_DROPPED=where(
            lambda c: c.d % 4 and c.family == "near one",
            lambda c: c.d % 4 == 0 and not c.family,
            shows=lambda failure: failure.index[1] == failure.case.arrays[0].shape[1] // 8 * 4,
            hint=UNWRITTEN,
        ),
        HALVES_SWAPPED=where(ordinary, rows_that_are("constant")),
        EXP_OVER_EXP=where(rows_that_are("offset"), lambda c: c.family == "near one", shows=gave_nan),
    ),
    *faults_of(
        kernels.rope,
        "float32",
        REREADS=where(
            lambda c: c.name == "in place",
            lambda c: c.name != "in place",
            shows=lambda failure: failure.index[1] >= failure.case.arrays[1].shape[1],  # the second half
            hint="only when `out` is an input",
        ),
        INTERLEAVED=where(ordinary, lambda c: c.d == 1),
        ANGLE_IN_HALF=where(ordinary, lambda c: c.values == "tied along d"),
        ONE_PAIR_TOO_MANY=where(
            lambda c: c.rows * c.d % 64 and c.d < 500 and c.name == "dense",
            lambda c: c.rows * c.d % 64 == 0,
            shows=says("wrote outside its output"),
            only_on="host",
        ),
    ),
    *faults_of(
        kernels.matmul,
        "float32",
        FIRST_TILE_OF_K=where(lambda c: c.k > 16 and not c.family, lambda c: c.k <= 16),
        FIRST_TILE_ROW_AND_COLUMN=where(
            lambda c: c.m > 64 and c.n > 64,
            lambda c: c.m <= 64 or c.n <= 64,
            shows=lambda failure: failure.index == (64, 64),
            hint="larger than a tile",
        ),
        K_TAIL_DROPPED=where(
            lambda c: c.k % 16 and c.family == "near one" and c.k < 5000,
            lambda c: c.k % 16 == 0,
        ),
        TF32_INPUTS=where(ordinary, lambda c: c.values == "tied along k", hint="TF32"),
        TILE_REUSED=where(lambda c: c.k > 16 and not c.family, lambda c: c.k <= 16, only_on="host"),
        TILE_NOT_PADDED=where(
            lambda c: c.k < 16 and not c.family,
            lambda c: c.k >= 16,
            shows=gave_nan,
            hint=RACE,
            only_on="host",
        ),
    ),
    *faults_of(
        kernels.whole_tile_matmul,
        "float16",
        ODD_TILE_DROPPED=where(lambda c: c.k % 16 and not c.family, lambda c: c.k % 16 == 0),
        # The first poison is 235.4 as a float16.
        ADDS_TO_OUT=where(
            lambda c: c.values == "tiny along k",
            shows=lambda failure: abs(failure.got - failure.wanted - 235.4) < 0.2,
        ),
        NARROW_BETWEEN_TILES=where(lambda c: c.k > 8 and not c.family, lambda c: c.k == 8, hint=ROUNDING),
    ),
    *SERVING_FAULTS,
]
TWINS = list(dict.fromkeys(fault.twin for fault in FAULTS))
