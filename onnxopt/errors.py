"""The errors that users can act on. Each message gives the cause and the remedy."""


class OnnxoptError(Exception):
    """The base of every error that onnxopt raises on purpose."""

    exit_status = 1


class InputError(OnnxoptError):
    """A model, a sample, an option or a path is not usable."""

    exit_status = 2


class BackendUnavailableError(OnnxoptError):
    """A backend that was asked for by name cannot run on this machine."""

    exit_status = 3
