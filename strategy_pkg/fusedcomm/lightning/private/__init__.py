"""Every use of Lightning's private API. `names.py` lists it, and checks it before a run starts.

The strategy interface does not reach the loops, yet exact resume, uneven data and named metrics are
about them. So a few of the Trainer's objects become instances of a subclass with one of the mixins
here. No class of Lightning's is changed, and other Trainers in the process are not affected.
"""
