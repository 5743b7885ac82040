"""A recorded run of a plant, read from a table."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd


class Run(NamedTuple):
    t: np.ndarray  # (samples,), from 0
    inputs: np.ndarray  # (samples, inputs), each held until the next sample
    outputs: np.ndarray  # (samples, outputs), NaN where missing


def read_run(path, time, inputs, outputs, decimal=".", **layout):
    """`layout` goes to `pandas.read_csv`. The newest row may be first, and outputs may be blank."""
    table = _read_text(path, **layout)

    def column(name, may_be_blank=False):
        if name not in table:
            raise ValueError(
                f"{path} has no column {name!r}, only {list(table)}. Check the name, --separator, "
                "--skip-rows and --encoding."
            )
        # pandas renames an exact repeat of a name.
        if list(table).count(name) > 1 or f"{name}.1" in table.columns.str.replace(" .", "."):
            raise ValueError(f"{path} has two columns called {name!r}. Rename one.")
        text = table[name]
        # Swapping the marks turns a point that is not the decimal mark into an error.
        swapped = text.str.translate(str.maketrans(decimal + ".", "." + decimal))
        numbers = pd.to_numeric(swapped, errors="coerce").astype(float)
        wrong = ~np.isfinite(numbers) & ~(may_be_blank & text.isna())
        if wrong.any():
            value = text[row := wrong.idxmax()]
            raise ValueError(
                f"{path} has {'no value' if pd.isna(value) else repr(value)} in column {name!r}, "
                f"data row {row + 1}. Give a plain number, with no mark for thousands and with "
                f"{decimal!r} for decimals (--decimal changes that), or delete the row."
            )
        if numbers.count() < 2:
            raise ValueError(f"{path} needs at least two values in column {name!r}.")
        return numbers.to_numpy()

    t = column(time)
    if np.ptp(t) == 0:
        raise ValueError(f"Column {time!r} of {path} never changes. Name the times with --time.")
    steps = np.sign(np.diff(t))
    direction = 1 if steps.sum() >= 0 else -1
    if (turns := np.flatnonzero(steps == -direction)).size:
        before, after = table[time].iloc[turns[0] : turns[0] + 2]
        raise ValueError(
            f"The clock {time!r} of {path} turns from {before} to {after} at data row "
            f"{table.index[turns[0] + 1] + 1}. Give each run a file of its own, or sort the rows."
        )
    return Run(
        t[::direction] - t.min(),
        np.stack([column(name) for name in inputs], axis=1)[::direction],
        np.stack([column(name, may_be_blank=True) for name in outputs], axis=1)[::direction],
    )


def _read_text(path, encoding="utf-8", **layout):
    try:
        # pandas loses a blank cell after a bare carriage return, which `open` turns into a newline.
        # And it only warns when it drops the values that have no heading.
        with open(path, encoding=encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            table = pd.read_csv(file, dtype=str, index_col=False, skipinitialspace=True, **layout)
    except (OSError, LookupError, ValueError, pd.errors.ParserWarning) as error:
        raise ValueError(
            f"Cannot read {path} as a table: {str(error).strip().rstrip('.')}. Check the path, "
            "--separator, --skip-rows and --encoding."
        ) from error
    return table.rename(columns=str.strip).dropna(how="all")
