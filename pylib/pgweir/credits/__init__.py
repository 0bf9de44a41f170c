from pgweir.credits.calls import CreditCalls as CreditCalls

__all__: list[str] = []
