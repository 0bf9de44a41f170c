"""Drops the code that an upgrade of pgweir has replaced, once no call is in it."""

from yoyo import step

from pgweir.schema.steps import clean_up

steps = [step(clean_up)]
