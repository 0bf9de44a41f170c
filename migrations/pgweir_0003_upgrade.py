"""Upgrades pgweir to schema version 3."""

from functools import partial

from yoyo import step

from pgweir.schema.steps import apply_step

__depends__ = {"pgweir_0002_upgrade"}
steps = [step(partial(apply_step, 3))]
