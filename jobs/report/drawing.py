"""The figures' common look, and their way into SVG."""

import io
import math
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from itertools import cycle

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, FAINT = "#1f2430", "#e6e8ec"
# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
COLOURS = {
    "trained": "#0072b2",
    "activation": "#d55e00",
    "activation-matched": "#e69f00",
    "refined": "#6a3d9a",
    "contrast": "#009e73",
    "prompted": "#cc79a7",
    "random": "#9aa0a8",
    "unsteered": INK,
}
SPARE_COLOURS = ("#56b4e9", "#b2182b", "#8c6d31")
PANEL_INCHES = (4.6, 3.0)
MOST_INCHES = 10.5  # across, or else the page would shrink the text
LOOK: dict = {
    "svg.fonttype": "none",  # text stays text, in any script
    "svg.hashsalt": "stylevec",
    "text.parse_math": False,  # a $ in a label is a dollar
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "figure.constrained_layout.h_pad": 0.09,
    "figure.constrained_layout.w_pad": 0.09,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa0a8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.6,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markersize": 5,
}

Panel = Callable[[Axes], None]


def colours_for(methods: Sequence[str]) -> dict[str, str]:
    spare = cycle(SPARE_COLOURS)
    # Activations are probed even where they are no method of the run.
    return {method: COLOURS.get(method) or next(spare) for method in (*methods, "activation")}


def caption(text: str, width: int = 28) -> str:
    """A user's text on one short line, with nothing that XML forbids."""
    text = "".join(" " if unicodedata.category(char) in ("Cc", "Cs", "Cn", "Zl", "Zp") else char for char in text)
    return text if len(text) <= width else text[: width - 1] + "…"


def svg(panels: Sequence[Panel], columns: int) -> bytes:
    """The panels in a grid, under one legend."""
    rows, buffer = math.ceil(len(panels) / columns), io.BytesIO()
    with matplotlib.rc_context(LOOK), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the reader's browser draws the letters
        figure, legend = Figure(layout="constrained"), dict[str, Artist]()
        for place, panel in enumerate(panels, start=1):
            panel(axes := figure.add_subplot(rows, columns, place))
            legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
        across = max(1, 46 * columns // (max(map(len, legend), default=0) + 5))
        lines = math.ceil(len(legend) / across)
        figure.set_size_inches(min(PANEL_INCHES[0] * columns, MOST_INCHES), PANEL_INCHES[1] * rows + 0.22 * lines)
        if legend:
            figure.legend(legend.values(), legend, loc="outside upper center", ncols=math.ceil(len(legend) / lines))
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
