"""Looks at a rank from outside, so also at one that holds the GIL or is stopped. Loads no torch.

A rank keeps what it shows in memory files, which others open through /proc/PID/fd. The kernel
allows that only to the same user, and the files end with the process.
"""
