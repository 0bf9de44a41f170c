from pgweir.lifecycles.calls import LifecycleCalls as LifecycleCalls

__all__: list[str] = []
