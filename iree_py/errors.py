"""Everything that a user can cause. Any other exception is a fault in iree-py."""


class Error(Exception):
    """The base of all iree-py errors. Each takes one message, so it survives pickling."""


class CompileError(Error):
    """The model can't be read or compiled."""


class ModuleError(Error):
    """The module file is damaged, too new, or has no code for this machine."""


class InputError(Error):
    """A request doesn't suit the model."""


class ConfigError(Error):
    """An option, a device name or a configuration file is wrong."""


class DeviceError(Error):
    """A device is missing or has failed."""


class OutOfMemoryError(DeviceError):
    """The work needs more memory than the device has or may use."""


class ClusterError(Error):
    """The cluster is unreachable, too small, or keeps losing the work."""


class DeadlineError(Error):
    """A request ran past its timeout."""


class BusyError(Error):
    """Too many requests are waiting."""
