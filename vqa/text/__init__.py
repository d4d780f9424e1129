"""Question encoders."""
