"""Turnmill turns conversation logs into training data. Importing it does not import Beam."""
