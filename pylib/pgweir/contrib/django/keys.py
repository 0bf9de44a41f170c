"""The keys of model instances. The database keeps their prefix with the table, so it outlasts a
rename of the model, or a move to another app."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.apps import apps
from django.core.exceptions import SynchronousOnlyOperation, ValidationError
from django.db import connections, router

from pgweir.calls.keys import own_prefix
from pgweir.contrib.django.definitions import quoted_table
from pgweir.contrib.django.tenants import tenant_of

_MAY_CALL = """
    select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
    where n.nspname = 'weir' and p.proname = %s and has_function_privilege(p.oid, 'execute')"""
_TABLES = """
    select given.name, c.oid, n.nspname from unnest(%s::text[]) given (name)
    join pg_catalog.pg_class c on c.oid = to_regclass(given.name)
    join pg_catalog.pg_namespace n on n.oid = c.relnamespace"""
_KEEP = """
    select weir.keep_table_key(c.oid, given.prefix, %s)
    from unnest(%s::oid[], %s::text[]) given (relation, prefix)
    join pg_catalog.pg_class c on c.oid = given.relation"""

_known: dict[tuple[object, ...], str] = {}
_before_migrating: dict[str, dict[int, str]] = {}


def prefix_of(model: Any, alias: str | None = None) -> str:
    """How the keys of a concrete model's rows start. It is looked up once in each process."""
    alias = alias or router.db_for_read(model)
    connection, meta = connections[alias], model._meta
    tenant = tenant_of(connection)
    if connection.vendor != "postgresql" or not (tenant or _follows_its_table(model)):
        return own_prefix(model)
    place = alias, connection.settings_dict["NAME"], tenant, meta.label, meta.db_table
    if place not in _known:
        try:
            found = _look_up(connection, model)
        except SynchronousOnlyOperation:
            with ThreadPoolExecutor(1) as thread:
                found = thread.submit(_look_up_apart, alias, tenant, model).result()
        if found is None:
            return own_prefix(model)
        _known[place] = found
    return _known[place]


def _follows_its_table(model: Any) -> bool:
    # An unmanaged model may share its table with another.
    return bool(model._meta.managed and not getattr(model, "weir_key", None))


def ask(connection: Any, query: str, *arguments: object) -> list[Any]:
    """The query's rows, through the driver's own cursor, which Django's tests do not count."""
    with connection.cursor() as wrapper:
        return list(wrapper.cursor.execute(query, arguments).fetchall())


def may_call(connection: Any, function: str) -> bool:
    """Whether schema weir has this function, and the connection's role may call it."""
    return bool(ask(connection, _MAY_CALL, function))


def _first_prefixes(connection: Any, prefixes: Mapping[Any, str]) -> dict[int, str]:
    """The models' prefixes by their tables' oids. That of a tenant's table names the tenant."""
    by_table = {quoted_table(model): prefix for model, prefix in prefixes.items()}
    return {
        oid: f"{schema}/{by_table[name]}" if schema == tenant_of(connection) else by_table[name]
        for name, oid, schema in ask(connection, _TABLES, list(by_table))
    }


def _look_up(connection: Any, model: Any) -> str | None:
    for oid, prefix in _first_prefixes(connection, {model: own_prefix(model)}).items():
        if _follows_its_table(model) and may_call(connection, "table_key"):
            return ask(connection, "select weir.table_key(%s::oid)", oid)[0][0] or prefix
        return prefix
    return None


def _look_up_apart(alias: str, tenant: str | None, model: Any) -> str | None:
    connection: Any = connections[alias]
    try:
        if tenant:
            connection.set_schema(tenant)
        return _look_up(connection, model)
    finally:
        connection.close()


def _keep(connection: Any, prefixes: Mapping[int, str], replace: bool = False) -> None:
    if prefixes and may_call(connection, "keep_table_key"):
        ask(connection, _KEEP, replace, list(prefixes), list(prefixes.values()))
        _known.clear()


def keep_prefix(connection: Any, model: Any, prefix: str) -> None:
    """Has the model's table keep this prefix, unless it has one."""
    if connection.vendor == "postgresql":
        _keep(connection, _first_prefixes(connection, {model: prefix}))


def _prefixes_now(connection: Any, models: Iterable[Any]) -> dict[int, str]:
    own = [model for model in models if model._meta.managed and not model._meta.proxy]
    return _first_prefixes(connection, {model: own_prefix(model) for model in own})


def before_migrating(using: str, apps: Any, **signal: object) -> None:
    """Keeps the prefixes that the tables have had so far."""
    if (connection := connections[using]).vendor == "postgresql":
        _before_migrating[using] = _prefixes_now(connection, apps.get_models())
        _keep(connection, _before_migrating[using])


def after_migrating(using: str, **signal: Any) -> None:
    """Does that again, since pgweir may only now be able to, and then sees to the new tables."""
    if (connection := connections[using]).vendor == "postgresql":
        _keep(connection, _before_migrating.pop(using, {}))
        chosen = [model for model in apps.get_models() if getattr(model, "weir_key", None)]
        _keep(connection, _prefixes_now(connection, chosen), replace=True)
        _keep(connection, _prefixes_now(connection, signal.get("apps", apps).get_models()))


def row_for(key: str) -> Any:
    """The instance that a key stands for, or None."""
    prefix, _, primary_key = key.partition(":")
    for model in apps.get_models() if primary_key else ():
        if model._meta.managed and not model._meta.proxy and prefix_of(model) == prefix:
            try:
                return model._base_manager.filter(pk=primary_key).first()
            except (ValueError, ValidationError):
                return None
    return None
