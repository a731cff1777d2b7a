"""Finds the root cause of an error, for a process that can report its failure to another only as text."""

import traceback


def root_cause_first(error: BaseException) -> list[tuple[str, str]]:
    """The type's name and the message of each exception that a traceback of `error` shows, in the same order."""
    chain = []
    report: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while report:
        chain.append((report.exc_type.__name__, str(report)))
        report = report.__cause__ or (None if report.__suppress_context__ else report.__context__)
    return chain[::-1]
