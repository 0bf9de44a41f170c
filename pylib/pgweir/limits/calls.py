"""The limits methods of a client."""

from pgweir.db.face import E, Face


class LimitCalls(Face[E]):
    pass
