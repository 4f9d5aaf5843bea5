"""The errors of loading and running applications."""

from tensorferry._errors import FerryError


class AppFileError(FerryError, ValueError, RuntimeError):
    """An application's file is damaged, or asks for something that cannot be done.

    Riallto reports such faults as either ValueError or RuntimeError, so this is both.
    """


class MissingAppFileError(AppFileError, FileNotFoundError):
    """An application's file does not exist."""


class AppRunError(FerryError, RuntimeError):
    """A run failed, or a buffer or runner was used in a way that cannot work."""


class AppTimeoutError(AppRunError, TimeoutError):
    """A run did not finish in time."""


class RunStopped(AppRunError):
    """The CPU device gave up a run because its caller said so."""


class IPUAppAlreadyLoaded(FerryError, RuntimeError):
    """The NPU has no room for an application, because others are loaded."""
