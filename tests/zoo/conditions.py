"""The words in which the tables of faults say which cases fail, and how."""

import numpy as np

from tests.zoo.reasons import Fault

LONG = "long dimensions"
ROUNDING = "the size of another rounding to 16 bits"
RACE = "a race"
UNWRITTEN = "never written"
STRIDES = "are strides ignored?"


def only(family):
    return f"only on these kinds of rows: {family}"


def rows_that_are(family, least=1):
    return lambda c: c.name == "hard rows" and c.family == family and c.along == "d" and c.d >= least


def all_but(*families):
    return lambda c: c.family not in (*families, "assorted")


def ordinary(c):
    """Of both signs, with enough rows and columns that luck hides nothing."""
    return c.name == "misaligned" or (c.name == "tiles" and c.values == "signed")


def says(text):
    return lambda failure: text in failure.what


def wrong_in(output):
    return says(f"in {output},")


def has(trait):
    return lambda failure: trait in failure.traits


def gave(value):
    return lambda failure: failure.got == value


def gave_nan(failure):
    return failure.index is not None and np.isnan(failure.got) and not np.isnan(failure.wanted)


def gave_too_much(failure):
    return abs(failure.got) > abs(failure.wanted)


def gave_too_little(failure):
    return abs(failure.got) < abs(failure.wanted)


def faults_of(launcher, dtype, **faults):
    return [Fault(launcher, switch, **{"dtype": dtype, **each}) for switch, each in faults.items()]


def where(fails, passes=None, **more):
    return {"fails": fails, "passes": passes, **more}
