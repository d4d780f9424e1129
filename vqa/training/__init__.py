"""From a prepared set to a run folder."""
