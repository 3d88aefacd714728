"""The HTTP service: routes by resource, over the classifier."""
