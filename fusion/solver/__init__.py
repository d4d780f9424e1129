"""Rank-(Lr, Lr, 1) decomposition of a given tensor."""
