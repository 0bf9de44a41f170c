"""The lifecycles methods of a client."""

from pgweir.db.face import E, Face


class LifecycleCalls(Face[E]):
    pass
