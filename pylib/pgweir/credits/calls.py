"""The credits methods of a client."""

from pgweir.db.face import E, Face


class CreditCalls(Face[E]):
    pass
