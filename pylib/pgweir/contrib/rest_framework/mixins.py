"""A model's transitions as actions of its viewset."""

from collections.abc import Collection
from typing import Any, ClassVar

from rest_framework import decorators, exceptions, serializers
from rest_framework.response import Response

from pgweir.contrib.rest_framework.exceptions import exception_handler
from pgweir.errors import WeirError


class _Move(serializers.Serializer):  # type: ignore[misc]
    reason = serializers.CharField(required=False, allow_blank=True, max_length=1000)
    expected_version = serializers.IntegerField(required=False, min_value=0, max_value=2**62)


def _pays_for_anyone(rules: dict[str, Any]) -> bool:
    return bool(rules.get("costs") or rules.get("transfers")) and not rules.get("guarded_by_client")


class TransitionsMixin:
    """Adds to a viewset `GET <row>/transitions/`, and `POST <row>/transitions/<name>/`.

    Both find the row with `get_object`, and act as `request.user`.
    """

    lifecycle: ClassVar[str | None] = None
    """Needed only if the model has several, and no `lifecycle_name`."""
    transition_names: ClassVar[Collection[str] | None] = None
    """The transitions that are offered. Default: all that users may run, except one that moves
    credit and has no permission or condition."""

    def _offered(self: Any, row: Any) -> set[str]:
        transitions = row.lifecycle_definition(row._state.db, self.lifecycle)["transitions"]
        names = {name for name, rules in transitions.items() if rules.get("run_by") != "system"}
        if self.transition_names is None:
            return {name for name in names if not _pays_for_anyone(transitions[name])}
        return names & {*self.transition_names}

    @decorators.action(detail=True)  # type: ignore[untyped-decorator]
    def transitions(self: Any, request: Any, **route: str) -> Response:
        """The row's state and version, and each way out with the codes that would deny it."""
        row = self.get_object()
        status, offered = row.subject(self.lifecycle).status(), self._offered(row)
        options = [
            {
                "name": option.transition,
                "to": option.to_state,
                "ok": option.ok,
                "denials": [denial.code for denial in option.denials],
                "retry_at": option.retry_at,
            }
            for option in row.buttons(request.user, self.lifecycle)
            if option.transition in offered
        ]
        return Response({"state": status.state, "version": status.version, "transitions": options})

    @decorators.action(["post"], True, "transitions/(?P<transition>[^/]+)", "transition")  # type: ignore[untyped-decorator]
    def apply_transition(self: Any, request: Any, transition: str, **route: str) -> Response:
        """Moves the row, and answers with it. A repeated `Idempotency-Key` header is a replay."""
        row, move = self.get_object(), _Move(data=request.data)
        if transition not in self._offered(row):
            raise exceptions.NotFound
        move.is_valid(raise_exception=True)
        options = {"idempotency_key": request.headers.get("Idempotency-Key"), **move.validated_data}
        try:
            row.apply_transition(transition, user=request.user, lifecycle=self.lifecycle, **options)
        except WeirError as error:
            if (response := exception_handler(error, {})) is None:
                raise
            return response
        return Response(self.get_serializer(row).data)
