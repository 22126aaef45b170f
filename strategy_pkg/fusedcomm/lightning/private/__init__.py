"""Every use of Lightning's private API, so that a new release has one folder to check.

The strategy interface does not reach the loops, yet exact resume, uneven data and named metrics are
about them. So for the length of a run, a few of the Trainer's objects become instances of a
subclass with one of the mixins here. No class of Lightning's is changed, and other Trainers in the
process are not affected.
"""
