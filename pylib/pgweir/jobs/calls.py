"""The jobs methods of a client."""

from pgweir.db.face import E, Face


class JobCalls(Face[E]):
    pass
