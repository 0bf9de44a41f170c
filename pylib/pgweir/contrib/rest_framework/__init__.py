"""pgweir in Django REST Framework. Import from the modules: DRF loads a default throttle while its
own views, which the others need, are still being imported."""
