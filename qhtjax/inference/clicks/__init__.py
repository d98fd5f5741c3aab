"""Likelihoods, states and simulation for time tags, from click to click."""
