"""Limits on which token may come next: grammars, allowed tokens and banned words."""
