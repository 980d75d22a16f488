"""The statistics of a tensor, worked out in float64 torch."""

import pytest


def statistics_of(x):
    values = x.detach().double().reshape(-1)
    finite = values[values.isfinite()]
    distance = finite - finite.mean()
    variance = (distance**2).mean()
    sizes = finite.abs()
    exact = {
        "numel": x.numel(),
        "zeros": (values == 0).sum(),
        "nans": values.isnan().sum(),
        "infs": values.isinf().sum(),
        "min": finite.min(),
        "max": finite.max(),
        "amax": sizes.max(),
        "amin_nonzero": sizes[sizes > 0].min(),
    }
    close = {
        "mean": finite.mean(),
        "std": variance.sqrt(),
        "rms": (finite**2).mean().sqrt(),
        "l1": sizes.sum(),
        "l2": (finite**2).sum().sqrt(),
        "skewness": (distance**3).mean() / variance**1.5,
        "kurtosis": (distance**4).mean() / variance**2,
    }
    # These two may cancel to nearly nothing, so they are compared with what was summed.
    slack = {"mean": 1e-12 * float(close["rms"]), "skewness": 1e-6}
    return {
        **{name: float(value) for name, value in exact.items()},
        **{
            name: pytest.approx(float(value), rel=1e-9, abs=slack.get(name, 0))
            for name, value in close.items()
        },
    }


def assert_statistics_of(x, summary):
    wanted = statistics_of(x)
    assert {name: getattr(summary, name) for name in wanted} == wanted
    assert (summary.dtype, summary.shape) == (str(x.dtype).removeprefix("torch."), tuple(x.shape))
