"""A recorded run of a plant, read from a table."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Run(NamedTuple):
    t: np.ndarray  # (samples,), from 0
    inputs: np.ndarray  # (samples, inputs), each held until the next sample
    outputs: np.ndarray  # (samples, outputs), NaN where missing


def read_run(path, time, inputs, outputs, **layout):
    """`layout` goes to `pandas.read_csv`. Rows may come in any order, and outputs may be blank."""
    try:
        table = pd.read_csv(path, index_col=False, skipinitialspace=True, **layout)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read {path} as a UTF-8 table: {str(error).strip()}. Check the path, "
            "--separator and --skip-rows."
        ) from error
    table = table.rename(columns=str.strip).dropna(how="all")

    def column(name, may_be_blank=False):
        if name not in table:
            raise ValueError(
                f"{path} has no column {name!r}, only {list(table)}. Check the name, --separator "
                "and --skip-rows."
            )
        if f"{name}.1" in table:
            raise ValueError(f"{path} has two columns called {name!r}. Rename one.")
        numbers = pd.to_numeric(table[name], errors="coerce").astype(float)
        wrong = ~np.isfinite(numbers) & ~(may_be_blank & table[name].isna())
        if wrong.any():
            value = table[name][row := wrong.idxmax()]
            found = "no value" if pd.isna(value) else repr(str(value))
            raise ValueError(
                f"{path} has {found} in column {name!r}, data row {row + 1}. Give a plain number "
                "(for decimal commas, pass --decimal ,) or delete the row."
            )
        if numbers.count() < 2:
            raise ValueError(f"{path} needs at least two values in column {name!r}.")
        return numbers.to_numpy()

    t = column(time)
    if np.ptp(t) == 0:
        raise ValueError(f"Column {time!r} of {path} never changes. Name the times with --time.")
    order = np.argsort(t, kind="stable")
    return Run(
        t[order] - t.min(),
        np.stack([column(name) for name in inputs], axis=1)[order],
        np.stack([column(name, may_be_blank=True) for name in outputs], axis=1)[order],
    )
