"""Every error that Reserver raises on purpose. Each message is one line."""


class ReserverError(Exception):
    """The base of Reserver's errors."""

    exit_code = 1


class BadInput(ReserverError):
    """A request, file or setting is wrong. The message names the field, and nothing changed."""

    exit_code = 2


class NotFound(ReserverError):
    """No reservation, instance or host has that name."""


class Forbidden(ReserverError):
    """The request context may not make this call, or names another project."""


class Unavailable(ReserverError):
    """The ledger, the bus or a worker cannot be reached, or is too busy.

    The call may still run, so give a request a key before you send it again.
    """


class Refused(ReserverError):
    """The answer is no, and there is no reservation to carry the reason. Nothing changed."""

    exit_code = 3
