"""An application's limits, enforced inside PostgreSQL."""

# Each subject lists its own public names in `__all__`.
from pgweir.client import AsyncWeir as AsyncWeir
from pgweir.client import Transaction as Transaction
from pgweir.client import Weir as Weir
from pgweir.credits import *  # noqa: F403
from pgweir.db.retries import retry as retry
from pgweir.errors import *  # noqa: F403
from pgweir.jobs import *  # noqa: F403
from pgweir.lifecycles import *  # noqa: F403
from pgweir.limits import *  # noqa: F403
from pgweir.operations import *  # noqa: F403
