"""The ``gluon-noisy`` command."""
