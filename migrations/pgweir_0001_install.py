"""Installs pgweir's current schema."""

from functools import partial

from yoyo import step

from pgweir.schema.steps import apply_step

steps = [step(partial(apply_step, 1))]
