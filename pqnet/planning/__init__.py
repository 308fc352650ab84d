"""From a dataset to a plan: facts first, then decisions."""
