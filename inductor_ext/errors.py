"""What can go wrong, by name."""


class Unsupported(Exception):
    """An op or a region is outside what the kernels can express. The message is the reason in the report."""


class BuildError(RuntimeError):
    """A supported region did not become a kernel."""


class BuildWarning(UserWarning):
    """A supported region did not become a kernel, and was left to Inductor."""


class InvarianceWarning(UserWarning):
    """Under `batch_invariant`, a graph has ops whose order of arithmetic is not ours to fix."""


class ProfileWarning(UserWarning):
    """A calibration's profile is damaged, or is for another machine, and is not used."""


class SkipWarning(UserWarning):
    """The option `skip` has a name that no kernel has."""


class Mismatch(RuntimeError):
    """Under `verify`, a kernel's result differs from ATen's by more than rounding explains."""


class SimulationError(RuntimeError):
    """A kernel did something in the simulator that would be undefined on a GPU."""


class SyncError(SimulationError):
    """A kernel has a race or a deadlock, or ends with work in flight. The message names the lines."""
