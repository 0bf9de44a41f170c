from pgweir.limits.calls import LimitCalls as LimitCalls

__all__: list[str] = []
