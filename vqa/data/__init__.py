"""From questions and photos to a prepared set on disk."""
