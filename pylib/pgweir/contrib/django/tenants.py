"""What pgweir needs to know about django-tenants. Without it, there is never a tenant."""

from typing import Any

from django.conf import settings

ONE_TABLE_ONLY = (
    "a lifecycle governs one table, and each tenant would have its own; move the model to an app "
    "that is only among the shared ones"
)


def _public_schema() -> str:
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def tenant_of(connection: Any) -> str | None:
    """The schema of the tenant that is active on the connection."""
    schema: str | None = getattr(connection, "schema_name", None)
    return None if schema == _public_schema() else schema


def is_tenant_app(app: Any) -> bool:
    """Whether each tenant gets its own copy of the app's tables."""
    kinds = getattr(settings, "TENANT_TYPES", {})
    names = {*getattr(settings, "TENANT_APPS", ())}
    names.update(*(kind["APPS"] for name, kind in kinds.items() if name != _public_schema()))
    return not names.isdisjoint([app.name, f"{app.__module__}.{type(app).__name__}"])
