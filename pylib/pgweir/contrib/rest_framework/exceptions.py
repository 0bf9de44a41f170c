"""The function for the setting EXCEPTION_HANDLER."""

import logging
from typing import Any

from rest_framework import views
from rest_framework.response import Response

from pgweir.errors import WeirError, is_conflict
from pgweir.problems import SOON_SECONDS, Problem, problem_for

logger = logging.getLogger("pgweir")


def exception_handler(error: Exception, context: dict[str, Any]) -> Response | None:
    """Answers pgweir's errors and conflicts with a problem body, and leaves others to DRF's own."""
    if isinstance(error, WeirError):
        problem = error.problem
    elif is_conflict(error):
        problem = problem_for("unavailable", SOON_SECONDS)
    else:
        return views.exception_handler(error, context)
    if problem.status == 500:
        return None  # Django then reports it as any other fault.
    if problem.status == 503 or problem.code == "invalid_request":
        logger.warning("answered %s: %s", problem.status, error)
    views.set_rollback()
    return _response(problem)


def _response(problem: Problem) -> Response:
    response = Response(problem.body, problem.status, headers=problem.headers)
    response.content_type = "application/problem+json"
    return response
