"""Visual question answering with self-pruning block-term fusion."""
