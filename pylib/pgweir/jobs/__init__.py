from pgweir.jobs.calls import JobCalls as JobCalls

__all__: list[str] = []
