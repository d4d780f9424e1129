"""Region extractors: a photo in, feature vectors and their boxes out."""
