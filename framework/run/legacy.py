from framework.migration.round_robin import refuse_if_scrambled, scrambling_of

__all__ = ["refuse_if_scrambled", "scrambling_of"]
