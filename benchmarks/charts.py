"""The manual's chart of KL against size."""

from .harness import WORK

# The codebooks benchmark leaves {series: [[label, bits, KL], …]} here; ours start with "ours".
QUALITY_POINTS = WORK / "quality-points.json"
_OURS, _OTHER = "#2a7ab0", "#d9822b"


def quality(series, path):
    axes = _axes(height=4.5)
    for number, (name, points) in enumerate(series.items()):
        labels, bits, divergences = zip(*sorted(points, key=lambda point: point[1]), strict=True)
        # The two sides' points often coincide, so the peer's are hollow and labelled on the right.
        is_ours = name.startswith("ours")
        colour, fill, side = (_OURS, "full", "right") if is_ours else (_OTHER, "none", "left")
        marker, shift = "os^Dv"[number % 5], (-6, -9) if is_ours else (6, 3)
        axes.plot(bits, divergences, f"{marker}-", color=colour, fillstyle=fill, label=name)
        for label, *place in zip(labels, bits, divergences, strict=True):
            axes.annotate(
                label, place, shift, textcoords="offset points", ha=side, size=8, color=colour
            )
    axes.set(yscale="log", xlabel="bits a weight", ylabel="KL from the original (lower is closer)")
    _plain_numbers(axes.yaxis)
    axes.margins(x=0.1)
    axes.legend(frameon=False)
    _save(axes, path)


def _axes(height):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plain_numbers(axis):
    from matplotlib.ticker import LogLocator, NullFormatter

    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _save(axes, path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "stable"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})
