"""Wald's sequential test, which stops as soon as the evidence is enough."""
