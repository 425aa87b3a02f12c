"""How a check of the simulation fails."""


class Broken(BaseException):
    """Not an Exception, so that the worker in whose write it is raised cannot swallow it."""


def require(condition, promise):
    if not condition:
        raise Broken(promise)
