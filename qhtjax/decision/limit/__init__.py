"""The quantum limit: what no measurement of a system and its field can beat."""
