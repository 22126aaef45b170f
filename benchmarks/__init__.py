"""Speed, as ratios between contenders that take turns in one run."""
