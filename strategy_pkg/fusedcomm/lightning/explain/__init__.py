"""A running job's account of itself: who is stuck, slow, not finite or gone."""
