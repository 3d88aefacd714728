"""What everything else stands on: policies, the decision, statistics, settings and errors."""
