import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import pgweir
from pgweir import Column, Cost, Definition, Quota, Rate, State, Transition
from tests.support import raises


def test_the_builder_makes_the_document(listings, weir):
    weir.define_lifecycle(
        Definition(
            "listing",
            table="listings",
            initial="draft",
            states={"draft": State(), "active": State(quotas=[Quota(5, ["user_id"])])},
            transitions={
                "publish": Transition(
                    "*",
                    "active",
                    cooldown=timedelta(days=1, seconds=30),
                    not_after=datetime(2030, 1, 1, tzinfo=UTC),
                    rate_limits=[Rate(10, "1 hour", "actor")],
                    costs=Cost(30, Column("user_id", prefix="user:"), spender=[Column("title")]),
                )
            },
        )
    )
    assert weir.lifecycle("listing").definition()["transitions"]["publish"] == {
        "from": "*",
        "to": "active",
        "cooldown": "1 days 30 seconds",
        "not_after": "2030-01-01T00:00:00+00:00",
        "rate_limits": [{"max_hits": 10, "per": "1 hour", "scope": "actor"}],
        "costs": {
            "amount": 30,
            "owner": {"column": "user_id", "prefix": "user:"},
            "spender": [{"column": "title"}],
        },
    }


def test_the_builder_has_every_key_of_the_grammar(db):
    kinds = {"lifecycle": Definition, "state": State, "quota": Quota, "transition": Transition}
    for name, kind in (kinds | {"rate limit": Rate, "cost": Cost}).items():
        keys = db.column("select key from weir_private.grammar where object = %s", name)
        assert {field.removesuffix("_") for field in kind.__dataclass_fields__} == set(keys)


def test_a_subject_from_start_to_end(listings, weir, weir_clock):
    listings.define(active={"ttl": "9 days", "expires_via": "expire"})
    listings.add(42)
    listing, tomorrow = weir.lifecycle("listing").subject(42), weir_clock.now() + timedelta(days=1)
    listing.freeze(until=tomorrow, reason="Under review")
    assert not listing.check("publish")
    with pytest.raises(pgweir.TransitionDenied, match="frozen until") as denied:
        listing.apply("publish", actor=7)
    assert denied.value.retry_at == denied.value.denials[0].retry_at == tomorrow
    assert listing.unfreeze()
    assert [option.transition for option in listing.transitions() if option.ok] == [
        "archive",
        "publish",
    ]
    assert listing.apply("publish", changes={"deadline": tomorrow}).version == 1
    listing.set_expiry(tomorrow)
    assert listing.status().expires_at == tomorrow
    assert listing.cancel_schedule(listing.schedule("close", tomorrow))
    assert listing.check_rollback() and listing.rollback().to_state == "draft"
    with pytest.raises(pgweir.RollbackDenied):
        listing.rollback()
    listing.override("closed", reason="by hand")
    assert [entry.kind for entry in listing.history(limit=2)] == ["override", "rollback"]


def test_errors_have_their_classes(listings, weir_dsn):
    async def main():
        async with pgweir.AsyncWeir(weir_dsn) as weir:
            with pytest.raises(pgweir.InvalidDefinition) as invalid:
                await weir.define_lifecycle({"name": "x"})
            assert len(invalid.value.details["problems"]) == 6
            with pytest.raises(pgweir.QuotaScopeChanged):
                await weir.lifecycle("listing").subject(1).apply("publish", changes={"user_id": 2})

    listings.define(active={"quotas": [{"max": 1, "scope": ["user_id"]}]})
    listings.add(1)
    asyncio.run(main())


def test_a_page_of_subjects(listings, weir):
    listings.define(publish={"requires_actor": True})
    listings.add(1, 2)
    lifecycle = weir.lifecycle("listing")
    lifecycle.subject(2).freeze(reason="Under review")
    assert list(lifecycle.transitions(iter([2, 9, 1, "2"]), actor=7).items()) == [
        ("2", lifecycle.subject(2).transitions(actor=7)),
        ("9", []),
        ("1", lifecycle.subject(1).transitions(actor=7)),
    ]
    assert lifecycle.statuses([2, 9, 1]) == {key: lifecycle.subject(key).status() for key in "12"}
    assert lifecycle.statuses([]) == lifecycle.transitions([]) == {}
    for bad in ("12", 12, [1.5]):
        with pytest.raises(pgweir.InvalidArgument, match="subject"):
            lifecycle.statuses(bad)


def test_an_expiry_is_extended_and_a_failed_schedule_retried(listings, weir, weir_clock):
    listings.define(active={"ttl": "9 days", "expires_via": "expire"})
    listings.add(1, status="active")
    listing = weir.lifecycle("listing").subject(1)
    assert listing.extend_expiry("1 day", actor=7) == weir_clock.now() + timedelta(days=10)
    listing.schedule("reopen", weir_clock.now())
    listings.sweep()
    failed, expiry = listing.schedules()
    assert (failed.status, expiry.kind) == ("failed", "expiry")
    listing.apply("close")
    assert listing.retry_schedule(failed.schedule_id, reason="It is closed now")
    listings.sweep()
    assert listing.status().state == "active"


LOAD = "insert into listings (id, status) values (%s, 'closed')"


def test_an_import_ends_with_its_block(listings, weir, db):
    listings.define(insert_states=["draft"])
    lifecycle = weir.using(db).lifecycle("listing")
    with db.transaction():
        with lifecycle.importing(actor=7, reason="Fixture"):
            db.run(LOAD, 1)
        with raises("WR103"), db.transaction():
            db.run(LOAD, 2)
        with pytest.raises(KeyError), lifecycle.importing():
            raise KeyError
        with raises("WR103"), db.transaction():
            db.run(LOAD, 2)
    [entry] = lifecycle.subject(1).history()
    assert (entry.kind, entry.actor, entry.reason) == ("import", "7", "Fixture")
    with raises("23505"), db.transaction(), lifecycle.importing():
        db.run(LOAD, 1)


def test_an_import_needs_a_transaction(listings, weir, db):
    listings.define()
    for client in (weir, weir.using(db)):
        importing = client.lifecycle("listing").importing()
        with pytest.raises(pgweir.InvalidArgument, match="none is open"), importing:
            pass


def test_an_async_import(listings, weir, weir_dsn):
    async def load(tx):
        async with tx.lifecycle("listing").importing():
            await tx.connection.execute(LOAD, [1])

    async def main():
        async with pgweir.AsyncWeir(weir_dsn) as client:
            await client.run(load)
            for wrong, advice in ((client, "none is open"), (weir, "use `with`")):
                with pytest.raises(pgweir.InvalidArgument, match=advice):
                    await load(wrong)
            importing = client.lifecycle("listing").importing()
            with pytest.raises(pgweir.InvalidArgument, match="async with"), importing:
                pass

    listings.define(insert_states=["draft"])
    asyncio.run(main())
    assert listings.kinds(1) == ["import"]
