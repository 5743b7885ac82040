"""The plant and its running cost."""

from typing import Any

import equinox as eqx

from .signals import Timed, as_numbers


class System(eqx.Module):
    """The plant x' = A x + B u with the running cost xᵀ Q x + uᵀ R u.

    Each matrix may be a function of time. Q defaults to zero and R to the identity; a scalar
    stands for that multiple of the identity. The labels appear in plots and messages.
    """

    A: Timed
    B: Timed
    Q: Timed
    R: Timed
    state_labels: tuple[str, ...] | None = eqx.field(static=True)
    input_labels: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        A: Timed,
        B: Timed,
        Q: Timed = None,
        R: Timed = None,
        *,
        state_labels: tuple[str, ...] | list[str] | None = None,
        input_labels: tuple[str, ...] | list[str] | None = None,
    ):
        self.A, self.B = as_numbers("A", A), as_numbers("B", B)
        self.Q, self.R = as_numbers("Q", Q), as_numbers("R", R)
        self.state_labels = None if state_labels is None else tuple(state_labels)
        self.input_labels = None if input_labels is None else tuple(input_labels)

    @classmethod
    def from_statespace(cls, model: Any, Q: Timed = None, R: Timed = None) -> "System":
        """The A, B and labels of a continuous-time `StateSpace` from python-control or SciPy.

        To limit or observe its outputs, pass `model.C` and `model.D` to a constraint or cost.
        """
        if not all(hasattr(model, name) for name in ("A", "B", "dt")):
            raise TypeError(
                f"`model` must be a state-space model, not {type(model).__name__}. Convert it with "
                "`control.ss(model)`, or with SciPy's `model.to_ss()`."
            )
        if model.dt:
            raise ValueError(
                f"`model` is a discrete-time system (dt = {model.dt}), but the solver works in "
                "continuous time. Pass the model from which it was sampled."
            )
        labels = {name: getattr(model, name, None) for name in ("state_labels", "input_labels")}
        return cls(model.A, model.B, Q, R, **labels)
