"""Scores for masks, and comparisons between models."""
