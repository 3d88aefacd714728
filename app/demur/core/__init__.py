"""What everything else stands on: bundles, policies, the decision, statistics and errors."""
