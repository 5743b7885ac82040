"""Where the experiments leave their pictures."""

from pathlib import Path

FIGURES = Path(__file__).resolve().parent.parent / "figures"


def save(figure, name):
    FIGURES.mkdir(exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=120)
    print(f"Saved {FIGURES / name}.png")
