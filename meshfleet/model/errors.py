"""Errors that reach a caller. The type says whose fault it is; the text says what to do."""


class MeshError(Exception):
    """An operation did not happen. `code` is for programs, and the text is for people and models."""

    code = "error"


class InvalidRequest(MeshError):
    """The caller's arguments, files or settings are wrong."""

    code = "invalid"


class NotFound(MeshError):
    """The caller named something that does not exist."""

    code = "not_found"


class Refused(MeshError):
    """The request is well formed, but identity, a limit or the present state forbids it."""

    code = "refused"


class StorageError(MeshError):
    """The store could not be read or written. Nothing of the request was kept."""

    code = "storage"


class Unavailable(MeshError):
    """The daemon could not be reached, or went away before it answered."""

    code = "unavailable"


def error_for(code: str, text: str) -> MeshError:
    """Rebuild an error that crossed the wire."""
    kinds = {kind.code: kind for kind in MeshError.__subclasses__()}
    return kinds.get(code, MeshError)(text)
