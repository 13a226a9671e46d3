"""Metrics, few-shot scores and pictures of what a network has learnt."""
