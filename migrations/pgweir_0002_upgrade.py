"""Upgrades pgweir to schema version 2."""

from functools import partial

from yoyo import step

from pgweir.schema.steps import apply_step

__depends__ = {"pgweir_0001_install"}
steps = [step(partial(apply_step, 2))]
