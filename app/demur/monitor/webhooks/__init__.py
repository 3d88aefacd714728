"""Telling the operator's own system about verdicts and drift alarms."""
