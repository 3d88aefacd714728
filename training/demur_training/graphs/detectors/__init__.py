"""A detector as a network of findings: each finding's logit is that of its best box."""
