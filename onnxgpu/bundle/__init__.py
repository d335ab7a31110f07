"""Bundles: a model with its plans and kernels in one file (docs/bundles.md). The loader imports this package."""


class BundleWarning(UserWarning):
    """A bundle's plans do not fit and are made again from the model inside, or it lacks some that were asked for."""
