"""What a trajectory must meet."""

import equinox as eqx

from .signals import Numbers, Timed, as_numbers


class Bound(eqx.Module):
    """lower ≤ C x + D u ≤ upper, at every instant of the window `during`.

    With neither C nor D it limits the controls. A limit may be infinite. The window defaults to
    the horizon, and `during=(t, t)` limits the state at one instant. A `penalty` makes the bound
    soft, at a price of penalty × ∫ max(0, violation) dt for each row.
    """

    C: Timed
    lower: Timed
    upper: Timed
    D: Timed
    during: tuple[Numbers, Numbers] | None
    penalty: Numbers

    def __init__(
        self,
        C: Timed = None,
        lower: Timed = None,
        upper: Timed = None,
        D: Timed = None,
        during: tuple[Numbers, Numbers] | None = None,
        penalty: Numbers = None,
    ):
        if lower is None and upper is None:
            raise ValueError("A `Bound` needs a `lower` or an `upper` limit.")
        if during is not None:
            try:
                start, end = during
            except (TypeError, ValueError) as error:
                raise ValueError("`during` must be a pair of times, (start, end).") from error
            during = as_numbers("during", start), as_numbers("during", end)
        self.C, self.D = as_numbers("C", C), as_numbers("D", D)
        self.lower, self.upper = as_numbers("lower", lower), as_numbers("upper", upper)
        self.during, self.penalty = during, as_numbers("penalty", penalty)


class Waypoint(eqx.Module):
    """C x(t) = value. Without C it fixes the whole state.

    If `t` has shape (N,), `value` is (N, p), and it holds at each of the times.
    """

    t: Numbers
    value: Numbers
    C: Numbers

    def __init__(self, t: Numbers, value: Numbers, C: Numbers = None):
        self.t, self.value = as_numbers("t", t), as_numbers("value", value)
        self.C = as_numbers("C", C)
