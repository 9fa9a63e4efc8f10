import numpy as np
import pytest
from matplotlib.colors import to_rgba
from matplotlib.text import Text

import labkit as lk


def texts(figure):
    return " | ".join(text.get_text() for text in figure.findobj(Text))


def colour_at(axes, x, y):
    """Through the axis's own scale, on which a value lies at its bits over 256."""
    image = axes.images[0]
    start = image.get_extent()[0]
    column, row = (int(np.sign(v) * int(np.float16(abs(v)).view(np.uint16)) / 256 - start) for v in (x, y))
    return tuple(image.get_array()[row, column])


def test_the_maps_put_errors_and_regions_where_they_are():
    def flawed(x, y):
        return np.where((x > 100) & (y < -1), 0, x * y)

    right, wrong = (lk.check_exhaustive("multiply", f, every=2039, backend="host") for f in (None, flawed))
    figure = right.plot(wrong)
    _, of_right, of_wrong, regions = figure.axes

    plain = colour_at(of_right, 1000, -10)
    assert colour_at(of_wrong, 1000, -10) == to_rgba("#cf222e")
    assert colour_at(of_wrong, -10, 1000) == colour_at(regions, 1.1, 1.1) == plain
    assert colour_at(regions, 5000, -5000) == pytest.approx(to_rgba("#cc79a7"))
    assert colour_at(regions, -1e-3, 1e-3) == pytest.approx(to_rgba("#009e73"))
    ticks = dict(
        zip((label.get_text() for label in regions.get_xticklabels()), regions.get_xticks(), strict=True)
    )
    assert ticks["$-1$"] == -0x3C
    for label in ("host", "SAMPLE", "one x in 2039", f"flawed: {wrong.wrong:,} over budget"):
        assert label in texts(figure)


def test_a_unary_op_gets_a_profile_along_x():
    def flushing(x):
        return np.where(np.abs(x) < 2.0**-126, np.zeros_like(x), -x)

    survey = lk.check_exhaustive("negative", flushing, dtype="bfloat16", backend="host")
    figure = survey.plot()
    histogram, profile, _ = figure.axes

    assert [bar.get_height() for bar in histogram.patches] == survey.histogram.tolist()
    assert [bar.get_x() for bar in profile.patches] == [-1, 0]
    assert "all 65,536 inputs" in texts(figure)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_surveys_of_different_things_are_refused():
    half, brain = (
        lk.check_exhaustive("negative", np.negative, dtype=d, backend="host") for d in ("f16", "bf16")
    )
    with pytest.raises(ValueError, match="one op and dtype"):
        half.plot(brain)
