"""The manual's plot: Reserver against Placement, and one driver against the other."""

from matplotlib.figure import Figure

from tests.bench import tables
from tests.bench.boots import consistency

BLUE, ORANGE, GREY = "#0072b2", "#e69f00", "#888888"


def draw(figures, path):
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    axes = figure.subplot_mosaic([["peer", "peer"], list(consistency.FLEETS)])
    peer = figures["placement"]
    names = [name for name in tables.FLEETS if name in figures and name in peer]
    ours = [figures[name]["best"]["rate"] for name in names]
    theirs = [peer[name]["rate"] for name in names]
    labels = [
        f"{peer[name]['label']}\n{a / b:,.0f}{tables.TIMES}"
        for name, a, b in zip(names, ours, theirs, strict=True)
    ]
    top = axes["peer"]
    _pairs(top, labels, ("Reserver: whole boots", ours, BLUE), ("Placement: claims", theirs, GREY))
    top.set(title="Reserver against Placement", ylabel="a second (log scale)", yscale="log")
    top.set_ylim(min(theirs) / 3, max(ours) * 12)

    rates = {(r["fleet"], r["driver"], r["workers"]): r["rate"] for r in figures["consistency"]}
    for fleet in consistency.FLEETS:
        series = [
            (driver, [rates[fleet, driver, n] for n in consistency.WORKERS], colour)
            for driver, colour in zip(consistency.DRIVERS, (BLUE, ORANGE), strict=True)
        ]
        _pairs(axes[fleet], consistency.WORKERS, *series)
        axes[fleet].set(title=f"Racing workers, {fleet} fleet", ylim=(0, 1.3 * max(rates.values())))
        axes[fleet].set(xlabel="workers", ylabel="boots a second")
    figure.savefig(path, dpi=100)


def _pairs(axes, labels, *series):
    for shift, (name, values, colour) in zip((-0.2, 0.2), series, strict=True):
        places = [at + shift for at in range(len(labels))]
        bars = axes.bar(places, values, 0.38, label=name, color=colour)
        axes.bar_label(bars, [f"{v:,.0f}" if v >= 100 else f"{v:.1f}" for v in values], padding=2)
    axes.set_xticks(range(len(labels)), labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", ncols=2, frameon=False)
