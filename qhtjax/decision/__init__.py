"""Deciding between hypotheses, and how often that goes wrong."""
