"""Maximum likelihood, and the information that a record holds about parameters."""
