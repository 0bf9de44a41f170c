"""The code for Citus on one plain server, so that CI runs it too."""

from pathlib import Path

from pgweir.schema.scripts import CITUS_BY_HAND, citus_sql

HASHES = {1: (-(2**31), -1), 2: (0, 2**31 - 1)}


def filled(template, db, shard):
    tables = db.rows("select relation::text, spread_by from weir_node.spread_tables")
    names = {table.split(".")[1]: f"_{shard}" if column else "" for table, column in tables}
    names |= {"shard": f"weir_shard_{shard}", "id": shard}
    for name, value in (names | dict(zip(("low", "high"), HASHES[shard], strict=True))).items():
        template = template.replace(f"{{{name}}}", str(value))
    return template


def emulate_shards(db):
    """Gives a migrated database two shards, each with its copy of the functions."""
    db.run("set check_function_bodies = off; create schema weir_node")
    db.execute(citus_sql("originals", "generated/adapted", *CITUS_BY_HAND).encode())
    for call, statement in db.rows("select call, statement from weir_node.generated_code()"):
        calls = "\n".join(filled(call, db, shard) for shard in HASHES if call)
        db.execute(statement.replace("{calls}", calls).encode())
    db.execute(Path(__file__).with_suffix(".sql").read_bytes())
    template = """
        create schema {shard}; create schema {shard}_public;
        create function {shard}.enlist() returns void language plpgsql as 'begin end';"""
    for shard in HASHES:
        db.execute(filled(template + citus_sql("generated/copies"), db, shard).encode())
    db.run("reset check_function_bodies; select weir.reset_access()")
