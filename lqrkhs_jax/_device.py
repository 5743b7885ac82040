"""Which kind of device the code is traced for."""

import jax


def on_cpu() -> bool:
    """Whether code that is traced now will run on a CPU, unless it is moved."""
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"
