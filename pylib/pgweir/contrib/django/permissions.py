"""The permissions to freeze and to unfreeze, which each model with LifecycleMixin gets."""

from typing import Any

from django.apps import apps as global_apps
from django.db import router


def create_freeze_permissions(app_config: Any, using: str, **signal: Any) -> None:
    """Runs after `migrate`, as Django's own does. So a model needs no migration for them."""
    apps = signal.get("apps", global_apps)
    try:
        permission = apps.get_model("auth", "Permission")
        types = apps.get_model("contenttypes", "ContentType").objects.db_manager(using)
    except LookupError:
        return
    if not router.allow_migrate_model(using, permission):
        return
    present = {model._meta.label_lower for model in apps.get_models()}
    for model in app_config.get_models():
        meta = model._meta
        if hasattr(model, "declared_lifecycles") and meta.label_lower in present:
            kind, _ = types.get_or_create(app_label=meta.app_label, model=meta.model_name)
            for verb in ("freeze", "unfreeze"):
                permission.objects.using(using).get_or_create(
                    content_type=kind,
                    codename=f"{verb}_{meta.model_name}",
                    defaults={"name": f"Can {verb} {meta.verbose_name_raw}"},
                )
